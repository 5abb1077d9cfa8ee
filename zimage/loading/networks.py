"""Carries out a plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
from zimage.loading.planning import Footprint, Plan
from zimage.loading.streaming import Conveyor, from_file
from zimage.model import EIGHT_BIT_OPS, PICTURE_OPS
from zimage.model.dit import DiT
from zimage.model.qwen import Qwen
from zimage.model.vae import Decoder
from zimage.ops.variants import Variant


@dataclass(frozen=True)
class Networks:
    text_encoder: Qwen
    transformer: DiT
    vae: Decoder


def load_networks(
    checkpoint: Checkpoint,
    plan: Plan,
    device: torch.device,
    dtype: torch.dtype,
    quant: str | None,
    meanwhile: Callable[[Networks], None],
) -> Networks:
    """While the weights are read, the kernels compile and then `meanwhile` runs. If it raises, the reading stops."""
    with Reader(device) as reader:
        networks = Networks(
            _build(checkpoint.text_encoder, None, plan.text_encoder, reader, dtype, plan.away[0]),
            _build(checkpoint.transformer, quant, plan.transformer, reader, dtype, plan.away[1], plan.pinned),
            _build(checkpoint.vae, None, plan.vae, reader, dtype),
        )
        if why_no_kernels(device) is None:
            prepare(device, _sources(checkpoint, ops.activation_dtype(dtype), quant))
        meanwhile(networks)
    return networks


def vae_on_cpu(checkpoint: Checkpoint) -> Decoder:
    with Reader(cpu := torch.device("cpu")) as reader:
        return Builder(checkpoint.vae, None, Memory(cpu), reader).network(torch.float32)


def _build(
    part: Part,
    quant: str | None,
    sizes: Footprint,
    reader: Reader,
    dtype: torch.dtype,
    away: frozenset[str] = frozenset(),
    pinned: bool = False,
) -> Any:
    conveyor = Conveyor(reader.device, sizes.largest_layer) if pinned else None

    def place(builder: Builder, name: str, build: Build) -> Any:
        if name not in away:
            return build(builder)
        return (conveyor.add if conveyor else from_file)(builder, build, sizes.layers[name])

    memory = memory_for(sizes.total - sum(sizes.layers[name] for name in away), reader.device)
    return Builder(part, quant, memory, reader, place).network(dtype)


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
