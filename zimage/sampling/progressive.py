"""Draws the early steps at half size, while noise still drowns the detail that a smaller latent lacks.

This is the method of SPEED (howardhx/speed). Here the small start and the detail that is added later are the two parts
of one full-size noise, so a seed keeps roughly its picture.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# A finished latent's power at the frequency w is POWER * w ** -POWER_FALL.
POWER, POWER_FALL = 203.615, 1.9155
# The picture grows once the first missing frequency would be predicted with more than this error.
MAX_ERROR = 0.01


def count_small_steps(sigmas: Sequence[float], height: int, width: int) -> int:
    """Returns how many steps a latent of this size takes at half size. The last is always at full size."""
    power = POWER * (min(height, width) / 4) ** -POWER_FALL
    if power <= MAX_ERROR or min(height, width) < 4:
        return 0
    switch = 1 / (1 + math.sqrt(MAX_ERROR / (power * (1 + power - MAX_ERROR))))
    return sum(sigma > switch for sigma in sigmas[:-2])


def shrink_noise(noise: Tensor, multiple: int) -> Tensor:
    """Returns the low frequencies of noise [channels, height, width], which are white noise of half the size."""
    height, width = (math.ceil(side / 2 / multiple) * multiple for side in noise.shape[1:])
    return inverse_dct(dct(noise)[:, :height, :width])


def grow(small: Tensor, sigma: float, noise: Tensor) -> tuple[Tensor, float]:
    """Returns a latent of the noise's size, and its noise level.

    Spread over more pixels, the picture is fainter beside the noise, just as at a higher level.
    """
    spectrum = sigma * dct(noise)
    spectrum[:, : small.shape[1], : small.shape[2]] = dct(small)
    zoom = math.sqrt(noise.numel() / small.numel())
    gain = zoom / (1 + (zoom - 1) * sigma)
    return gain * inverse_dct(spectrum), gain * sigma


def dct(x: Tensor) -> Tensor:
    """Returns the orthonormal DCT-II over the last two axes."""
    return _basis(x, -2) @ x @ _basis(x, -1).T


def inverse_dct(spectrum: Tensor) -> Tensor:
    return _basis(spectrum, -2).T @ spectrum @ _basis(spectrum, -1)


def _basis(like: Tensor, axis: int) -> Tensor:
    size = like.shape[axis]
    index = torch.arange(size, device=like.device)
    # The angles are reduced as integers, where nothing is lost.
    basis = (index[:, None] * (2 * index + 1) % (4 * size) * (math.pi / (2 * size))).cos() * math.sqrt(2 / size)
    basis[0] /= math.sqrt(2)
    return basis.to(like.dtype)
