"""Resizing a mask, and hiding what it marks."""

import numpy as np
from PIL import Image, ImageOps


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


def filled(photo: Image.Image, mask: Image.Image) -> Image.Image:
    """Returns the photo with the colours around the mask's white spread over it. Both have one size."""
    layer = photo.convert("RGBA")
    layer.putalpha(ImageOps.invert(mask))
    return _without_holes(layer)


def _without_holes(layer: Image.Image) -> Image.Image:
    """Lays the picture over a half-size copy of itself, in which the holes are smaller, and so on until they close."""
    if layer.size == (1, 1) or layer.getchannel("A").getextrema()[0] == 255:
        return layer.convert("RGB")
    half = layer.reduce(2)
    half.putalpha(half.getchannel("A").point(lambda alpha: 255 if alpha else 0))
    result = _without_holes(half).resize(layer.size, Image.Resampling.BILINEAR)
    result.paste(layer, mask=layer)
    return result
