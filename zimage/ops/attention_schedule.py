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
MAX_SHARED_WAVES = 3
HANDOVER_WARPS = 12
# A warp hands over 17 quads of floats for each lane, and a mark.
HANDOVER_BYTES = HANDOVER_WARPS * (17 * 32 + 1) * 16
MACROS = {"MAX_WORKERS": MAX_WORKERS, "HANDOVER_WARPS": HANDOVER_WARPS, "HANDOVER_BYTES": HANDOVER_BYTES}


class Cut(ctypes.Structure):
    _fields_ = [("item", ctypes.c_int), ("key", ctypes.c_int)]


class Schedule(ctypes.Structure):
    _fields_ = [("handovers", ctypes.c_void_p), ("whole_waves", ctypes.c_int), ("cuts", Cut * (MAX_WORKERS + 1))]


class Costs(NamedTuple):
    """A kernel's times, in units of a tall item's run of `keys` keys."""

    keys: int
    short_run: float
    piece: float
    """It is the time to begin and end an item, or a piece of one."""
    handover: float
    """It is what a piece takes longer if another worker began its item."""


class Plan(NamedTuple):
    work: Work
    schedule: Schedule
    has_handovers: bool

    def for_launch(self, like: Tensor, blocks: int) -> tuple[Schedule, Tensor | None]:
        """Returns the schedule, and the memory that it points to."""
        if not self.has_handovers:
            return self.schedule, None
        handovers = like.new_empty((blocks, HANDOVER_BYTES), dtype=torch.uint8)
        return Schedule(handovers.data_ptr(), self.schedule.whole_waves, self.schedule.cuts), handovers


def _cut_within(share: float, first_item: int, work: Work, workers: int, costs: Costs) -> list[tuple[int, int]] | None:
    """Gives each worker in turn all that it can do in the time `share`. Returns None if items are left."""
    runs, tall, count = ceil_div(work.tokens, costs.keys), work.tall_items * work.heads, work.count
    # An item is finished only after it was begun, so both pieces must fit into the time of one share.
    may_cut = share >= runs + 2 * costs.piece + costs.handover
    item, run, cuts = first_item, 0, [(first_item, 0)]
    for _ in range(workers):
        room = share - (costs.handover if run else 0)
        while item < count:
            pace = 1 if item < tall else costs.short_run
            room -= costs.piece
            if (runs - run) * pace > room:
                if may_cut and room > costs.handover + pace:
                    run = int(room / pace)
                break
            room -= (runs - run) * pace
            item, run = item + 1, 0
        cuts.append((item, run * costs.keys))
    return cuts if item == count else None


def _plan_within(limit: float, work: Work, workers: int, costs: Costs) -> Plan | None:
    """Whole waves are preferred, since their workers read the same keys at the same time."""
    runs, tall = ceil_div(work.tokens, costs.keys), work.tall_items * work.heads
    if (tall + (work.count - tall) * costs.short_run) * runs + work.count * costs.piece > limit * workers:
        return None
    wave_time = runs + costs.piece
    for waves in range(min(tall // workers, int(limit / wave_time)), -1, -1)[:MAX_SHARED_WAVES]:
        if cuts := _cut_within(limit - waves * wave_time, waves * workers, work, workers, costs):
            return Plan(work, Schedule(None, waves, tuple(cuts)), any(key for _, key in cuts))
    return None


@functools.lru_cache(maxsize=1024)
def choose_plan(tokens: int, heads: int, unit: int, workers: int, costs: Costs) -> Plan:
    """Returns the plan that ends soonest, to within half a run. An item's units have `unit` queries."""
    candidates = mixes(tokens, heads, unit)
    least = ceil_div(tokens, unit) * heads * ceil_div(tokens, costs.keys) // (3 * workers)
    plans = (_plan_within(limit, work, workers, costs) for limit in itertools.count(least, 0.5) for work in candidates)
    return next(filter(None, plans))
