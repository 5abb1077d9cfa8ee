"""The transformer's weights on a device: their formats, their LoRAs, and the blocks that are streamed."""

from typing import Any

from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.loading.builder import Builder
from zimage.loading.layers import Layers, Moves
from zimage.loading.memory import memory_for
from zimage.loading.merging import ActiveLoras, Merger, Refills
from zimage.loading.planning import SLOTS, BlockPlan, footprint
from zimage.loading.streaming import Home, LayerPrefetcher
from zimage.model.control import ControlNet
from zimage.model.dit import DiT
from zimage.model.precision import Precision
from zimage.notices import tell_once

NOT_PINNED = (
    "Not all the streamed blocks could be pinned in main memory, so some are read again at each step, which is "
    "slower. Free some memory, or try `quant=int8`, which halves them."
)


class LoadedWeights:
    """At first only what lies outside the blocks is read. `follow` reads the blocks."""

    def __init__(self, part: Part, precision: Precision, quant: str | None, loras: ActiveLoras, reader: Reader) -> None:
        self.device, self.precision, self.quant = reader.device, precision, quant
        self.merger = Merger(part, self.device, loras)
        self.blocks = Layers()
        self.prefetcher: LayerPrefetcher | None = None
        self.refills: Refills = {}
        """These refill the weights that lie outside the blocks."""
        self.dit: DiT = self._build(part, reader, self.merger, self.refills)
        self.fixed_bytes = footprint(part, precision, quant).fixed
        self.own_blocks = len(self.blocks)
        self.control: ControlNet | None = None

    @property
    def resident_bytes(self) -> int:
        slots = SLOTS * self.prefetcher.slot_bytes if self.prefetcher else 0
        return self.fixed_bytes + slots + sum(block.size for block in self.blocks if block.home == Home.DEVICE)

    def read_control(self, part: Part, reader: Reader) -> None:
        """A ControlNet's blocks are streamed with the transformer's. No LoRA changes them."""
        self.control = self._build(part, reader, Merger(), None)

    def drop_control(self) -> None:
        """The slots were made for the largest block, so they go too."""
        self.control = self.prefetcher = None
        del self.blocks[self.own_blocks :]
        self.blocks.not_pinnable.clear()
        for block in self.blocks:
            if block.home == Home.HOST:
                block.release()

    def moves(self, plan: BlockPlan) -> Moves:
        return self.blocks.moves(plan.streamed, Home.HOST if plan.pinned else Home.FILE)

    def follow(self, plan: BlockPlan, reader: Reader) -> None:
        moves = self.moves(plan)
        # All memory is given up before any is taken.
        for block in moves:
            block.release()
        if plan.pinned:
            self.prefetcher = self.prefetcher or LayerPrefetcher(self.device, max(block.size for block in self.blocks))
            self.prefetcher.expect([block.name for block in self.blocks if block.name in plan.streamed])
        else:
            self.prefetcher = None
        self.blocks.read(moves, reader, self.prefetcher)
        if self.prefetcher:
            self.prefetcher.expect([block.name for block in self.blocks if block.home == Home.HOST])
        if self.blocks.not_pinnable:
            tell_once(NOT_PINNED)

    def release(self, size: float) -> set[str]:
        """Sends blocks back to their file until so many bytes are free, and returns their names."""
        released = set()
        for block in reversed(self.blocks):
            if size > 0 and block.home == Home.DEVICE:
                block.release()
                released.add(block.name)
                size -= block.size
        return released

    def merge(self, loras: ActiveLoras) -> None:
        if self.prefetcher:
            self.prefetcher.forget()
        in_blocks = {name: refill for block in self.blocks for name, refill in block.refills.items()}
        self.merger.change(loras, self.refills | in_blocks)

    def _build(self, part: Part, reader: Reader, merger: Merger, refills: Refills | None) -> Any:
        sizes = footprint(part, self.precision, self.quant)
        memory, place = memory_for(sizes.fixed, self.device), self.blocks.placer(sizes)
        return Builder(part, self.quant, memory, reader, place, merger, refills).network(self.precision)
