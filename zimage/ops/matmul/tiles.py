"""Which tiles a GEMM uses: a pure function of the shape and the card, so that the same request gives the same bytes."""

import functools
from typing import NamedTuple

from zimage.ops.core.launching import CLUSTER, ceil_div, makespan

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


@functools.cache
def tiles_for(operand_bytes: int, normalises: bool = False) -> tuple[Tile, ...]:
    """Returns the tiles that a product can use.

    With eight-bit operands, wgmma takes only multiples of 16 tokens. If the epilogue also normalises, there are too few
    registers for the widest tile.
    """
    if operand_bytes == 2:
        return TILES
    fitting = TILES[:-1] if normalises else TILES
    return tuple(tile for tile in fitting if tile.tokens % 16 == 0)


@functools.lru_cache(maxsize=1024)
def choose_tile(tokens: int, weight_rows: int, multiprocessors: int, tiles: tuple[Tile, ...] = TILES) -> Tile:
    """Returns the tile whose waves end soonest. Most of the difference is the last wave's idle multiprocessors."""

    def cost(tile: Tile) -> int:
        pairs = ceil_div(tokens, CLUSTER * tile.tokens) * ceil_div(weight_rows, WEIGHT_ROWS)
        return ceil_div(pairs, multiprocessors // CLUSTER) * (tile.tokens + TILE_OVERHEAD)

    return min(tiles, key=cost)


def band_rows(tokens: int, depth_bytes: int, row_tokens: int) -> int:
    """Returns how many rows of tiles, each `row_tokens` high, are finished together. The bands are of equal height."""
    rows = ceil_div(tokens, row_tokens)
    most_rows = max(4, BAND_BYTES // (depth_bytes * row_tokens))
    bands = ceil_div(rows, most_rows)
    return ceil_div(rows, bands)


# The mma.sync loop's tiles have up to STRIPS strips of STRIP tokens, and advance by STEP_BYTES.
STRIP = 32
STRIPS = 4
STEP_BYTES = 64
# A lap is one step for each of the four stages. The depth is split only between laps.
LAP_STEPS = 4
MAX_SPLITS = 4
# Costs are in units of one strip's step, and are fitted to INT8 on an H100.
# Each step also copies the weights, and each block also has to start and end.
STEP_OVERHEAD = 3
BLOCK_OVERHEAD = 30
EPILOGUE_PER_STRIP = 5
# A block of a split tile writes its sums, and the last reads those of all.
PARTIALS_PER_STRIP = 3


class Tiling(NamedTuple):
    height: int
    """The tokens in a tile."""
    tiles: int
    whole_tiles: int
    """The number of tiles that one block computes alone. The later ones are split along the depth."""
    splits: int
    """The number of blocks that share a split tile."""
    wave: int
    """The number of blocks that run at once."""
    whole_waves: int
    """Each of the first `wave` blocks computes this many tiles in turn. Any other block has one job."""

    @property
    def blocks(self) -> int:
        jobs = self.whole_tiles + (self.tiles - self.whole_tiles) * self.splits
        return jobs - (self.whole_waves - 1) * self.wave


def _laps(depth_bytes: int) -> int:
    return ceil_div(depth_bytes, LAP_STEPS * STEP_BYTES)


def tilings(tokens: int, weight_rows: int, depth_bytes: int, multiprocessors: int) -> list[Tiling]:
    """Returns the mma.sync loop's candidates. At each height it splits nothing, the last wave, or the short tiles."""
    candidates, columns = [], ceil_div(weight_rows, WEIGHT_ROWS)
    for height in range(STRIPS * STRIP, 0, -STRIP):
        tiles = ceil_div(tokens, height) * columns
        full = tokens // height * columns
        whole_waves = full // multiprocessors
        waves = multiprocessors, max(1, whole_waves)
        candidates.append(Tiling(height, tiles, tiles, 1, *waves))
        for splits in range(2, min(MAX_SPLITS, _laps(depth_bytes)) + 1):
            for whole_tiles in sorted({whole_waves * multiprocessors, full} - {tiles}):
                candidates.append(Tiling(height, tiles, whole_tiles, splits, *waves))
    return candidates


@functools.lru_cache(maxsize=1024)
def choose_tiling(tokens: int, weight_rows: int, depth_bytes: int, multiprocessors: int) -> Tiling:
    """Returns the tiling that ends soonest."""

    def block_cost(tile_tokens: int, splits: int) -> float:
        strips = ceil_div(tile_tokens, STRIP)
        joining = PARTIALS_PER_STRIP * (1 + splits) if splits > 1 else 0
        steps = LAP_STEPS * ceil_div(_laps(depth_bytes), splits)
        return steps * (strips + STEP_OVERHEAD) + BLOCK_OVERHEAD + strips * (EPILOGUE_PER_STRIP + joining)

    def cost(tiling: Tiling) -> float:
        full = tokens // tiling.height * ceil_div(weight_rows, WEIGHT_ROWS)
        waves, left = divmod(full, multiprocessors)
        splits = 1 if tiling.whole_tiles >= full else tiling.splits
        blocks = [block_cost(tiling.height, splits)] * (left * splits)
        blocks += [block_cost(tokens % tiling.height, tiling.splits)] * ((tiling.tiles - full) * tiling.splits)
        return waves * block_cost(tiling.height, 1) + makespan(blocks, multiprocessors)

    return min(tilings(tokens, weight_rows, depth_bytes, multiprocessors), key=cost)
