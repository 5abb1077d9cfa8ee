"""The transformer's weights on a device: their formats, their LoRAs, and the blocks that are streamed."""

from typing import Any

from zimage import devices
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.loading.builder import Builder
from zimage.loading.layers import Layers, Moves
from zimage.loading.memory import memory_for
from zimage.loading.merging import ActiveLoras, Merger, Refills
from zimage.loading.pinned_copies import PinnedCopies
from zimage.loading.plain_weights import PlainReader, PlainWeights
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
# The most that the factors of the recent LoRAs may take on the device.
MAX_FACTOR_BYTES = 2 * devices.GIB
# Other devices use main memory, where the system's cache of the files already has the weights without LoRAs.
KEEPING_DEVICES = ("cuda",)


class LoadedWeights:
    """At first only what lies outside the blocks is read. `follow` reads the blocks."""

    def __init__(
        self,
        part: Part,
        precision: Precision,
        quant: str | None,
        loras: ActiveLoras,
        copies: PinnedCopies,
        reader: Reader,
    ) -> None:
        self.part, self.device, self.precision, self.quant = part, reader.device, precision, quant
        self.merger = Merger(part, self.device, loras)
        self.plain = PlainWeights(self.device)
        self.blocks = Layers(copies)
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
        return self.fixed_bytes + slots + self.block_bytes + self.cached_bytes

    @property
    def block_bytes(self) -> int:
        return sum(block.size for block in self.blocks if block.home == Home.DEVICE)

    @property
    def cached_bytes(self) -> int:
        """What is on the device only to make the next change of LoRAs quick."""
        return self.plain.device_bytes + self.merger.device_bytes

    def shrink_caches(self, size: float) -> None:
        if self.merger.device_bytes > size:
            self.merger.free_device()
        self.plain.shrink(size - self.merger.device_bytes)

    def read_control(self, part: Part, reader: Reader) -> None:
        """A ControlNet's blocks are streamed with the transformer's. No LoRA changes them."""
        self.control = self._build(part, reader, Merger(), None)

    def drop_control(self) -> None:
        """The slots were made for the largest block, so they go too."""
        self.control = self.prefetcher = None
        for block in self.blocks[self.own_blocks :]:
            self.blocks.copies.forget(block.name)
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

    def release(self, size: float, only_with_copies: bool) -> set[str]:
        """Frees so many bytes, first of caches and then of blocks, and returns those blocks' names."""
        cached = self.cached_bytes
        self.shrink_caches(max(0, cached - size))
        size -= cached - self.cached_bytes
        leaving = []
        for block in reversed(self.blocks):
            if size > 0 and block.home == Home.DEVICE:
                has_copy = not self.merger.stale and block.save_copy()
                if only_with_copies and not has_copy:
                    return set()
                leaving.append(block)
                size -= block.size
        for block in leaving:
            block.release()
        return {block.name for block in leaving}

    def merge(self, loras: ActiveLoras, plan: BlockPlan) -> bool:
        """Returns whether all the changes were made in place. CUDA graphs of the network then still hold."""
        if self.prefetcher:
            self.prefetcher.forget()
        # Others may have taken some memory since the plan was made.
        spare = min(plan.spare_bytes, devices.capacity(self.device) + self.cached_bytes)
        idle = max(0, plan.idle_bytes - (plan.spare_bytes - spare)) if self.device.type in KEEPING_DEVICES else 0
        self.merger.choose(loras, min(spare / 4, MAX_FACTOR_BYTES))
        in_blocks = {name: refill for block in self.blocks for name, refill in block.refills.items()}
        refills = {name: refill for name, refill in (self.refills | in_blocks).items() if name in self.merger.stale}
        if stored := self.part.stored:
            wanted = {piece: refill.dtype for name, refill in refills.items() for piece in stored[name]}
            self.plain.keep(wanted, idle - self.merger.device_bytes)
        with PlainReader(self.plain) as reader:
            for refill in refills.values():
                refill.run(reader)
        is_in_place = self.merger.stale == refills.keys()
        self.merger.stale.clear()
        self.shrink_caches(idle)
        return is_in_place

    def _build(self, part: Part, reader: Reader, merger: Merger, refills: Refills | None) -> Any:
        sizes = footprint(part, self.precision, self.quant)
        memory, place = memory_for(sizes.fixed, self.device), self.blocks.placer(sizes)
        return Builder(part, self.quant, memory, reader, place, merger, refills).network(self.precision)
