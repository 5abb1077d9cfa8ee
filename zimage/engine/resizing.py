"""Pillow's Lanczos resize, across and then down, in torch. With it a GPU need not wait for the host to resize."""

import numpy as np
import torch
from torch import Tensor

LOBES = 3
# Pillow's weights are whole numbers, with this many bits after the point.
FRACTION_BITS = 22
# The memory that a resize needs, with its input and its result in FP32.
BYTES_PER_PIXEL = 40


def lanczos(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """pixels: [height, width, channels] of bytes. `size` is (width, height)."""
    return _along(_along(pixels, 1, size[0]), 0, size[1])


def _along(pixels: Tensor, axis: int, length: int) -> Tensor:
    if pixels.shape[axis] == length:
        return pixels
    places, weights = (torch.from_numpy(each).to(pixels.device) for each in _taps(pixels.shape[axis], length))
    shape = list(pixels.shape)
    shape[axis] = length
    total = pixels.new_full(shape, 1 << (FRACTION_BITS - 1), dtype=torch.int32)
    for place, weight in zip(places, weights, strict=True):
        total.addcmul_(pixels.index_select(axis, place), weight.view(length, *[1] * (2 - axis)))
    return total.bitwise_right_shift_(FRACTION_BITS).clamp_(0, 255).to(torch.uint8)


def _taps(before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the old pixels that each new one is made of, and their weights. Both are [taps, after]."""
    scale = before / after
    stretch = max(scale, 1)
    centres = (np.arange(after) + 0.5) * scale
    first, end = ((centres + side * LOBES * stretch + 0.5).astype(int).clip(0, before) for side in (-1, 1))
    places = first + np.arange((end - first).max())[:, None]
    distances = (places - centres + 0.5) / stretch
    weights = np.sinc(distances) * np.sinc(distances / LOBES) * (places < end) * (np.abs(distances) < LOBES)
    weights = weights / weights.sum(0) * (1 << FRACTION_BITS)
    return places.clip(max=before - 1), (weights + np.copysign(0.5, weights)).astype(np.int32)
