"""How Hopper's persistent blocks share attention's items. kernels/attention/schedule.cuh has the scheme."""

import ctypes
import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from zimage.ops.attention_work import Work, mixes
from zimage.ops.core.launching import ceil_div

# A whole Hopper chip has so many multiprocessors.
MAX_WORKERS = 144
# The shares may hold so many waves of items.
MAX_SHARED_WAVES = 3
HANDOVER_WARPS = 12
# A warp hands over 17 quads of floats for each lane, and a mark.
HANDOVER_BYTES = HANDOVER_WARPS * (17 * 32 + 1) * 16
SCHEDULE_MACROS = {"MAX_WORKERS": MAX_WORKERS, "HANDOVER_WARPS": HANDOVER_WARPS, "HANDOVER_BYTES": HANDOVER_BYTES}


class Cut(ctypes.Structure):
    _fields_ = [("item", ctypes.c_int), ("key", ctypes.c_int)]


class AttentionSchedule(ctypes.Structure):
    cuda_name = "Schedule"
    _fields_ = [("handovers", ctypes.c_void_p), ("whole_waves", ctypes.c_int), ("cuts", Cut * (MAX_WORKERS + 1))]


class Durations(NamedTuple):
    """A kernel's times, in units of a tall item's run of `keys` keys."""

    keys: int
    short_run: float
    piece: float
    """It is the time to begin and end an item, or a piece of one."""
    handover: float
    """It is what a piece takes longer if another worker began its item."""


class Assignment(NamedTuple):
    work: Work
    schedule: AttentionSchedule
    has_handovers: bool

    def for_launch(self, like: Tensor, blocks: int) -> tuple[AttentionSchedule, Tensor | None]:
        """Returns the schedule, and the memory that it points to."""
        if not self.has_handovers:
            return self.schedule, None
        handovers = like.new_empty((blocks, HANDOVER_BYTES), dtype=torch.uint8)
        return AttentionSchedule(handovers.data_ptr(), self.schedule.whole_waves, self.schedule.cuts), handovers


def _cut_within(
    share: float, first_item: int, work: Work, workers: int, durations: Durations
) -> list[tuple[int, int]] | None:
    """Gives each worker in turn all that it can do in the time `share`. Returns None if items are left."""
    runs, tall, count = ceil_div(work.tokens, durations.keys), work.tall_items * work.heads, work.count
    # An item is finished only after it was begun, so both pieces must fit into the time of one share.
    may_cut = share >= runs + 2 * durations.piece + durations.handover
    item, run, cuts = first_item, 0, [(first_item, 0)]
    for _ in range(workers):
        room = share - (durations.handover if run else 0)
        while item < count:
            pace = 1 if item < tall else durations.short_run
            room -= durations.piece
            if (runs - run) * pace > room:
                if may_cut and room > durations.handover + pace:
                    run = int(room / pace)
                break
            room -= (runs - run) * pace
            item, run = item + 1, 0
        cuts.append((item, run * durations.keys))
    return cuts if item == count else None


def _assign_within(limit: float, work: Work, workers: int, durations: Durations) -> Assignment | None:
    """Whole waves are preferred, since their workers read the same keys at the same time."""
    runs, tall = ceil_div(work.tokens, durations.keys), work.tall_items * work.heads
    total = (tall + (work.count - tall) * durations.short_run) * runs + work.count * durations.piece
    if total > limit * workers:
        return None
    wave_time = runs + durations.piece
    for waves in range(min(tall // workers, int(limit / wave_time)), -1, -1)[:MAX_SHARED_WAVES]:
        if cuts := _cut_within(limit - waves * wave_time, waves * workers, work, workers, durations):
            return Assignment(work, AttentionSchedule(None, waves, tuple(cuts)), any(key for _, key in cuts))
    return None


@functools.lru_cache(maxsize=1024)
def assign(tokens: int, heads: int, unit: int, workers: int, durations: Durations) -> Assignment:
    """Returns the assignment that ends soonest, or nearly. An item's units have `unit` queries."""
    runs, candidates = ceil_div(tokens, durations.keys), mixes(tokens, heads, unit)
    least = int(runs * max(ceil_div(tokens, unit) * heads / (3 * workers), durations.short_run))
    limits = itertools.count(least, max(0.5, runs / 200))
    tries = (_assign_within(limit, work, workers, durations) for limit in limits for work in candidates)
    return next(filter(None, tries))
