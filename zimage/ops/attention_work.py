"""How the attention kernels divide their queries. kernels/attention/work.cuh has the scheme."""

import ctypes
import functools

from zimage.ops.core.launching import ceil_div, makespan

# A unit is the queries of one warpgroup. A tall item has three units, and a short item has two.
UNIT_QUERIES = 64
# The time of a short item over that of a tall one, as measured on an H100.
SHORT_ITEM_COST = 0.72
MAX_CANDIDATES = 8


class Work(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("tokens", "heads", "tall_items", "short_items")]

    @property
    def count(self) -> int:
        return int((self.tall_items + self.short_items) * self.heads)


def candidate_mixes(tokens: int, heads: int, unit: int) -> list[Work]:
    """Returns the mixes of tall and short items to try, with the most tall ones first. A unit has `unit` queries."""
    units = ceil_div(tokens, unit)
    tall_counts = range(ceil_div(units, 3), -1, -1)[:MAX_CANDIDATES]
    return [Work(tokens, heads, tall, max(0, ceil_div(units - 3 * tall, 2))) for tall in tall_counts]


@functools.lru_cache(maxsize=1024)
def choose_work(tokens: int, heads: int, multiprocessors: int) -> Work:
    """Returns the mix whose waves end soonest, where a block takes one whole item."""

    def cost(work: Work) -> float:
        items = [1.0] * (work.tall_items * heads) + [SHORT_ITEM_COST] * (work.short_items * heads)
        return round(makespan(items, multiprocessors), 6)

    return min(candidate_mixes(tokens, heads, UNIT_QUERIES), key=cost)
