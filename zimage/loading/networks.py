"""A checkpoint's networks on a device, with their layers where a plan puts them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from zimage import ops
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.cuda.compiler import Source
from zimage.cuda.launch import compiling_in_background
from zimage.formats.tensor import CODE_TYPES
from zimage.loading.builder import Build, Builder
from zimage.loading.memory import Memory, PinningRefused, memory_for
from zimage.loading.merging import ActiveLoras, Merger, Refills
from zimage.loading.planning import Footprint, Plan
from zimage.loading.streaming import Home, LayerPrefetcher, MovableLayer
from zimage.model import EIGHT_BIT_OPS, PICTURE_OPS
from zimage.model.control import ControlNet
from zimage.model.dit import DiT
from zimage.model.precision import Precision
from zimage.model.qwen import Qwen
from zimage.model.vae import Decoder
from zimage.notices import tell_once
from zimage.ops.core.launching import on_hopper
from zimage.ops.core.variants import Variant


class Networks:
    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        precision: Precision,
        quant: str | None,
        loras: ActiveLoras,
        reader: Reader,
    ) -> None:
        self.plan, self.device, self.precision = plan, reader.device, precision
        self.eight_bits = bool(quant) or "int8" in checkpoint.transformer.modes
        self.merger = Merger(checkpoint.transformer, self.device, loras)
        self.refills: Refills = {}
        """These refill the transformer's weights that lie outside its blocks."""
        self.text_layers: list[MovableLayer] = []
        self.blocks: list[MovableLayer] = []
        self.prefetcher: LayerPrefetcher | None = None
        self.text_home = Home.FILE
        """Where the text encoder's layers wait when they are not on the device."""
        self.left_in_file: set[MovableLayer] = set()
        """These could not be pinned, which is not tried again."""

        text_memory, dit_memory, vae_memory = (
            memory_for(sizes.fixed, self.device) for sizes in (plan.text_encoder, plan.transformer, plan.vae)
        )
        place_text, place_block = _movable(self.text_layers, plan.text_encoder), _movable(self.blocks, plan.transformer)

        def with_blocks(part: Part) -> Any:
            return Builder(part, quant, dit_memory, reader, place_block, self.merger, self.refills).network(precision)

        text_builder = Builder(checkpoint.text_encoder, None, text_memory, reader, place_text)
        self.text_encoder: Qwen = text_builder.network(precision)
        self.transformer: DiT = with_blocks(checkpoint.transformer)
        self.control: ControlNet | None = with_blocks(checkpoint.control) if checkpoint.control else None
        self.vae: Decoder = Builder(checkpoint.vae, None, vae_memory, reader).network(precision)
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

    def keep_text_encoder_in_host(self) -> None:
        """Pinning takes longer than one reading of the file, so this is for when more prompts have come."""
        if self.device.type == "cuda" and self.text_home != Home.HOST:
            self.text_home = Home.HOST
            self.follow(self.plan)

    def merge(self, loras: ActiveLoras) -> None:
        if self.prefetcher:
            self.prefetcher.forget()
        in_blocks = {name: refill for block in self.blocks for name, refill in block.refills.items()}
        self.merger.change(loras, self.refills | in_blocks)

    def _moves(self, plan: Plan) -> dict[MovableLayer, Home]:
        block_home = Home.HOST if plan.pinned else Home.FILE
        homes = {
            each: self.text_home if each.name in plan.streamed_text_layers else Home.DEVICE for each in self.text_layers
        }
        homes |= {each: block_home if each.name in plan.streamed_blocks else Home.DEVICE for each in self.blocks}
        homes |= {layer: Home.FILE for layer in self.left_in_file if homes[layer] == Home.HOST}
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
            elif home == Home.HOST:
                self._read_to_host(layer, reader)
        if self.prefetcher:
            self.prefetcher.expect([block.name for block in self.blocks if block.home == Home.HOST])

    def _read_to_host(self, layer: MovableLayer, reader: Reader) -> None:
        is_block = layer in self.blocks
        try:
            layer.read_to_host(reader, self.prefetcher if is_block else None)
        except PinningRefused:
            self.left_in_file.add(layer)
            if is_block:
                tell_once(
                    "Not all the streamed blocks could be pinned in main memory, so some are read from their file at "
                    "each step, which is slower. Free some memory, or try `quant=int8`, which halves them."
                )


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
    precision: Precision,
    quant: str | None,
    loras: ActiveLoras,
    while_reading: Callable[[Networks], None],
) -> Networks:
    """The kernels compile while the weights are read. If `while_reading` raises, the reading stops."""
    with Reader(device) as reader:
        with compiling_in_background(device, _sources(checkpoint, precision, quant, device)):
            networks = Networks(checkpoint, plan, precision, quant, loras, reader)
        while_reading(networks)
    return networks


def load_alone(part: Part, device: torch.device, precision: Precision) -> Any:
    with Reader(device) as reader:
        return Builder(part, None, Memory(device), reader).network(precision)


def _sources(checkpoint: Checkpoint, precision: Precision, quant: str | None, device: torch.device) -> Iterator[Source]:
    """Yields what the first picture would otherwise wait for, one kernel at a time."""
    eight_bits = {quant} if quant else {"int8"} & (checkpoint.transformer.modes | checkpoint.text_encoder.modes)
    variants = [Variant(precision.inner, mode) for mode in ("", *(eight_bits & set(CODE_TYPES)))]
    wanted = [(op, variant) for op in (*PICTURE_OPS, *EIGHT_BIT_OPS) for variant in (*variants, Variant(torch.float32))]
    wanted += [(op, Variant(precision.stream)) for op in (ops.rms_affine, ops.add)]
    if precision.int8_attention:
        wanted.append((ops.attention_int8, Variant(precision.inner)))
    for op, variant in wanted:
        sources = op.sources.get(variant, ())
        replaced = on_hopper(device) and any(source.hopper_only for source in sources)
        yield from (source for source in sources if not (replaced and source.file.endswith("sm75.cu")))
