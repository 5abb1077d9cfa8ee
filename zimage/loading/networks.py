"""Carries out a plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from zimage import ops
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.cuda.card import why_no_kernels
from zimage.cuda.compiler import Source
from zimage.cuda.launch import prepare
from zimage.formats.tensor import CODE_TYPES
from zimage.loading.builder import Build, Builder
from zimage.loading.memory import Memory, memory_for
from zimage.loading.merging import Merger, Refills
from zimage.loading.planning import Footprint, Plan
from zimage.loading.streaming import Conveyor, from_file
from zimage.model import EIGHT_BIT_OPS, PICTURE_OPS
from zimage.model.control import ControlNet
from zimage.model.dit import DiT
from zimage.model.qwen import Qwen
from zimage.model.vae import Decoder
from zimage.ops.core.variants import Variant
from zimage.pipeline.adapters import Active


@dataclass(frozen=True)
class Networks:
    text_encoder: Qwen
    transformer: DiT
    vae: Decoder
    control: ControlNet | None
    merger: Merger
    refills: Refills
    conveyor: Conveyor | None


def load_networks(
    checkpoint: Checkpoint,
    plan: Plan,
    device: torch.device,
    dtype: torch.dtype,
    quant: str | None,
    loras: Active,
    meanwhile: Callable[[Networks], None],
) -> Networks:
    """While the weights are read, the kernels compile and then `meanwhile` runs. If it raises, the reading stops."""
    conveyor, merger = Conveyor(device, plan.transformer.largest_layer) if plan.pinned else None, Merger(loras)
    refills: Refills = {}
    with Reader(device) as reader:

        def builder(part: Part, sizes: Footprint, away: frozenset[str], belt: Conveyor | None = None) -> Builder:
            def place(builder: Builder, name: str, build: Build) -> Any:
                if name not in away:
                    return build(builder)
                return (belt.add if belt else from_file)(builder, build, sizes.layers[name])

            return Builder(
                part, None, memory_for(sizes.total - sum(map(sizes.layers.__getitem__, away)), device), reader, place
            )

        dit = replace(builder(checkpoint.transformer, plan.transformer, plan.away[1], conveyor), quant=quant)
        networks = Networks(
            builder(checkpoint.text_encoder, plan.text_encoder, plan.away[0]).network(dtype),
            replace(dit, merger=merger, refills=refills).network(dtype),
            builder(checkpoint.vae, plan.vae, frozenset()).network(dtype),
            replace(dit, part=checkpoint.control).network(dtype) if checkpoint.control else None,
            merger,
            refills,
            conveyor,
        )
        if why_no_kernels(device) is None:
            prepare(device, _sources(checkpoint, ops.activation_dtype(dtype), quant))
        meanwhile(networks)
    return networks


def load_alone(part: Part, device: torch.device, dtype: torch.dtype) -> Any:
    with Reader(device) as reader:
        return Builder(part, None, Memory(device), reader).network(dtype)


def _sources(checkpoint: Checkpoint, dtype: torch.dtype, quant: str | None) -> Iterator[Source]:
    eight_bits = {quant} if quant else {"int8"} & (checkpoint.transformer.modes | checkpoint.text_encoder.modes)
    variants = [
        Variant(dtype),
        Variant(torch.float32),
        *(Variant(dtype, mode) for mode in eight_bits & set(CODE_TYPES)),
    ]
    for op in (*PICTURE_OPS, *EIGHT_BIT_OPS):
        for variant in variants:
            yield from op.sources.get(variant, ())
