"""Which tile the Hopper GEMM uses for a shape: a pure function, so that the same request gives the same bytes."""

import functools
from typing import NamedTuple

from zimage.ops.core.launching import CLUSTER, ceil_div

SLAB_ROWS = 64
SLABS = 4
WEIGHT_ROWS = SLABS * SLAB_ROWS
# The part of L2 that a band of x can count on while the weights stream through.
BAND_BYTES = 16 << 20


class Tile(NamedTuple):
    tokens: int
    stages: int


TILES = (Tile(96, 4), Tile(112, 4), Tile(128, 4), Tile(136, 4), Tile(144, 3), Tile(160, 3), Tile(176, 3))
# What a tile costs beyond its tokens, in tokens: it loads its weights however narrow it is.
TILE_OVERHEAD = 16


def tiles_for(operand_bytes: int) -> tuple[Tile, ...]:
    """wgmma takes integers only in multiples of 16 tokens."""
    return tuple(tile for tile in TILES if operand_bytes == 2 or tile.tokens % 16 == 0)


@functools.lru_cache(maxsize=1024)
def choose_tile(tokens: int, weight_rows: int, multiprocessors: int, operand_bytes: int = 2) -> Tile:
    """Returns the tile whose waves end soonest. Most of the difference is the last wave's idle multiprocessors."""

    def cost(tile: Tile) -> int:
        pairs = ceil_div(tokens, CLUSTER * tile.tokens) * ceil_div(weight_rows, WEIGHT_ROWS)
        return ceil_div(pairs, multiprocessors // CLUSTER) * (tile.tokens + TILE_OVERHEAD)

    return min(tiles_for(operand_bytes), key=cost)


def band_rows(tokens: int, depth_bytes: int, row_tokens: int) -> int:
    """Returns how many rows of tiles, each `row_tokens` high, are finished together. The bands are of equal height."""
    rows = ceil_div(tokens, row_tokens)
    return ceil_div(rows, ceil_div(rows, max(4, BAND_BYTES // (depth_bytes * row_tokens))))
