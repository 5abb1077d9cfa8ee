"""A checkpoint's networks on a device, with their layers where a plan puts them."""

from collections.abc import Callable, Iterator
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
from zimage.loading.merging import ActiveLoras, Merger, Refills
from zimage.loading.planning import Footprint, Plan
from zimage.loading.streaming import Home, LayerPrefetcher, MovableLayer
from zimage.model import EIGHT_BIT_OPS, PICTURE_OPS
from zimage.model.control import ControlNet
from zimage.model.dit import DiT
from zimage.model.qwen import Qwen
from zimage.model.vae import Decoder
from zimage.ops.core.variants import Variant


class Networks:
    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        dtype: torch.dtype,
        quant: str | None,
        loras: ActiveLoras,
        reader: Reader,
    ) -> None:
        self.plan, self.device, self.dtype = plan, reader.device, dtype
        self.merger = Merger(loras)
        self.refills: Refills = {}
        """These refill the transformer's weights that lie outside its blocks."""
        self.text_layers: list[MovableLayer] = []
        self.blocks: list[MovableLayer] = []
        self.prefetcher: LayerPrefetcher | None = None

        text_memory, dit_memory, vae_memory = (
            memory_for(sizes.fixed, self.device) for sizes in (plan.text_encoder, plan.transformer, plan.vae)
        )
        place_text, place_block = _movable(self.text_layers, plan.text_encoder), _movable(self.blocks, plan.transformer)

        def with_blocks(part: Part) -> Any:
            return Builder(part, quant, dit_memory, reader, place_block, self.merger, self.refills).network(dtype)

        self.text_encoder: Qwen = Builder(checkpoint.text_encoder, None, text_memory, reader, place_text).network(dtype)
        self.transformer: DiT = with_blocks(checkpoint.transformer)
        self.control: ControlNet | None = with_blocks(checkpoint.control) if checkpoint.control else None
        self.vae: Decoder = Builder(checkpoint.vae, None, vae_memory, reader).network(dtype)
        self._move(self._moves(plan), plan, reader)

    def must_move(self, plan: Plan) -> bool:
        return bool(self._moves(plan))

    def follow(self, plan: Plan) -> None:
        """Reads the layers whose home changes, and no others."""
        if moves := self._moves(plan):
            try:
                with Reader(self.device) as reader:
                    self._move(moves, plan, reader)
            except BaseException:
                for layer in moves:  # They may be half read. The next plan puts them right.
                    layer.release()
                raise
        self.plan = plan

    def merge(self, loras: ActiveLoras) -> None:
        if self.prefetcher:
            self.prefetcher.forget()
        in_blocks = {name: refill for block in self.blocks for name, refill in block.refills.items()}
        self.merger.change(loras, self.refills | in_blocks, self.device)

    def _moves(self, plan: Plan) -> dict[MovableLayer, Home]:
        block_home = Home.HOST if plan.pinned else Home.FILE
        homes = {
            each: Home.FILE if each.name in plan.streamed_text_layers else Home.DEVICE for each in self.text_layers
        }
        homes |= {each: block_home if each.name in plan.streamed_blocks else Home.DEVICE for each in self.blocks}
        return {layer: home for layer, home in homes.items() if layer.home != home}

    def _move(self, moves: dict[MovableLayer, Home], plan: Plan, reader: Reader) -> None:
        # All memory is given up before any is taken.
        for layer in moves:
            layer.release()
        if plan.pinned:
            self.prefetcher = self.prefetcher or LayerPrefetcher(self.device, plan.transformer.largest_layer)
            self.prefetcher.expect([block.name for block in self.blocks if block.name in plan.streamed_blocks])
        else:
            self.prefetcher = None
        for layer, home in moves.items():
            if home == Home.DEVICE:
                layer.read_to_device(reader)
            elif home == Home.HOST and self.prefetcher:
                layer.read_to_host(reader, self.prefetcher)


def _movable(layers: list[MovableLayer], sizes: Footprint) -> Callable[[Builder, str, Build], MovableLayer]:
    def place(builder: Builder, name: str, build: Build) -> MovableLayer:
        # It keeps nothing that leads back to the list, so a dropped model is freed without the collector.
        own = Builder(builder.part, builder.quant, Memory(builder.memory.device), merger=builder.merger)
        layers.append(MovableLayer(name, own, build, sizes.layers[name]))
        return layers[-1]

    return place


def load_networks(
    checkpoint: Checkpoint,
    plan: Plan,
    device: torch.device,
    dtype: torch.dtype,
    quant: str | None,
    loras: ActiveLoras,
    meanwhile: Callable[[Networks], None],
) -> Networks:
    """While the weights are read, the kernels compile and then `meanwhile` runs. If it raises, the reading stops."""
    with Reader(device) as reader:
        networks = Networks(checkpoint, plan, dtype, quant, loras, reader)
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
