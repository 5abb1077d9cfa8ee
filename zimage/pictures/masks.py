"""A mask at another size."""

import numpy as np
from PIL import Image


def covering(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Returns the mask at this size, white wherever any of its white pixels falls."""
    pixels = np.asarray(mask)
    for axis, count in enumerate(reversed(size)):
        ends = np.arange(count + 1) * pixels.shape[axis]
        firsts, lasts = ends[:-1] // count, (ends[1:] - 1) // count
        pooled = pixels.take(firsts, axis)
        for offset in range(1, (lasts - firsts).max() + 1):
            np.maximum(pooled, pixels.take(np.minimum(firsts + offset, lasts), axis), out=pooled)
        pixels = pooled
    return Image.fromarray(pixels)
