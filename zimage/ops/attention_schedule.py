"""How Hopper's persistent blocks share attention's items. kernels/attention/schedule.cuh has the scheme."""

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from zimage.ops.attention_work import Work, candidate_mixes
from zimage.ops.core.launching import ceil_div

# The number of multiprocessors on a full Hopper chip.
MAX_WORKERS = 144
# How many counts of whole waves are tried, from the largest down. The other items go into the workers' shares.
WAVE_COUNTS_TRIED = 3
HANDOVER_WARPS = 12
MARK_BYTES = 16
# A warp hands over 17 x 16 bytes for each of its 32 lanes, and then a mark.
HANDOVER_BYTES = HANDOVER_WARPS * (17 * 16 * 32 + MARK_BYTES)
SCHEDULE_MACROS = {"MAX_WORKERS": MAX_WORKERS, "HANDOVER_WARPS": HANDOVER_WARPS, "HANDOVER_BYTES": HANDOVER_BYTES}


class Cut(ctypes.Structure):
    _fields_ = [("item", ctypes.c_int), ("key", ctypes.c_int)]


class AttentionSchedule(ctypes.Structure):
    cuda_name = "Schedule"
    _fields_ = [("handovers", ctypes.c_void_p), ("whole_waves", ctypes.c_int), ("cuts", Cut * (MAX_WORKERS + 1))]


class Durations(NamedTuple):
    """A kernel's times. The unit is the time that a tall item takes for one run of `keys` keys."""

    keys: int
    short_run: float
    """The time that a short item takes for one run."""
    piece: float
    """The time to begin and end an item, or a piece of one."""
    handover: float
    """The extra time for a piece whose item another worker began."""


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
    """Gives each worker in turn all that it can do in the time `share`.

    Returns the (item, key) at which each share begins, and where the last ends. Returns None if items are left over.
    """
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
    """Returns an assignment that ends within the time `limit`, if there is one.

    Whole waves are preferred, since their workers read the same keys at the same time.
    """
    runs, tall = ceil_div(work.tokens, durations.keys), work.tall_items * work.heads
    total = (tall + (work.count - tall) * durations.short_run) * runs + work.count * durations.piece
    if total > limit * workers:
        return None
    wave_time = runs + durations.piece
    most_waves = min(tall // workers, int(limit / wave_time))
    for waves in range(most_waves, -1, -1)[:WAVE_COUNTS_TRIED]:
        if cuts := _cut_within(limit - waves * wave_time, waves * workers, work, workers, durations):
            return Assignment(work, AttentionSchedule(None, waves, tuple(cuts)), any(key for _, key in cuts))
    return None


@functools.lru_cache(maxsize=1024)
def assign(tokens: int, heads: int, unit: int, workers: int, durations: Durations) -> Assignment:
    """Returns the assignment that ends soonest, or nearly. An item's units have `unit` queries."""
    runs, candidates = ceil_div(tokens, durations.keys), candidate_mixes(tokens, heads, unit)
    least = int(runs * max(ceil_div(tokens, unit) * heads / (3 * workers), durations.short_run))
    # The time limit starts from a lower bound, and rises in small steps until some mix of items fits.
    limit: float = least
    while True:
        for work in candidates:
            if assignment := _assign_within(limit, work, workers, durations):
                return assignment
        limit += max(0.5, runs / 200)
