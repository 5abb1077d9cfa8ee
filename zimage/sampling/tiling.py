"""Denoises a latent that is larger than the model knows, in overlapping tiles.

The tiles' directions are blended at every step, so neighbours agree as they go, and there are no seams.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from zimage.sampling.denoising import Denoise, Prediction

MIN_OVERLAP = 1 / 4
Grid = tuple[int, int]
# The rows and the columns of a tile.
Place = tuple[slice, ...]


def tiled(denoise_at: Callable[[Place], Denoise], grid: Grid, tile: Grid) -> Denoise:
    """x is [rows * columns, values], row by row. `grid` and `tile` count the same patches."""
    places = list(itertools.product(*map(_spans, grid, tile)))
    denoisers = [denoise_at(place) for place in places]
    if tile == grid:
        return denoisers[0]

    def denoise_in_tiles(x: Tensor, sigma: float) -> Prediction:
        down, across = (_window(size, x.device) for size in tile)
        window = torch.outer(down, across)[..., None]
        latent = x.unflatten(0, grid)
        total, weights = torch.zeros_like(latent), torch.zeros_like(latent[..., :1])
        for place, denoise in zip(places, denoisers, strict=True):
            total[place] += window * denoise(latent[place].flatten(0, 1), sigma).direction.unflatten(0, tile)
            weights[place] += window
        return Prediction(x, sigma, (total / weights).flatten(0, 1))

    return denoise_in_tiles


def count_tiles(grid: Grid, side: int) -> int:
    return math.prod(len(_spans(length, min(side, length))) for length in grid)


def _spans(length: int, size: int) -> list[slice]:
    gaps = math.ceil((length - size) / (size * (1 - MIN_OVERLAP)))
    starts = (round((length - size) * index / max(1, gaps)) for index in range(gaps + 1))
    return [slice(start, start + size) for start in starts]


def _window(size: int, device: torch.device) -> Tensor:
    """Returns weights that fall smoothly to nearly nothing at a tile's edges."""
    return (math.pi * (torch.arange(size, device=device) + 0.5) / size).sin().square()
