"""What a mask marks. People paint white on black, erase a hole, or paint on a clear layer, and all three are read."""

from typing import cast

import numpy as np
from PIL import Image, ImageOps

# A clear layer is clear over most of its area and of its edge, and what is painted on it has few colours.
MIN_CLEAR_AREA, MIN_CLEAR_EDGE = 0.5, 0.6
MAX_STROKE_COLOURS = 8
FLAT_SHARE = 0.97
# In a mask that is white on black, fewer clear pixels than this are an accident.
MAX_STRAY_SHARE = 0.01
MAX_SAMPLES = 100_000


def marked_part(image: Image.Image) -> Image.Image:
    """Returns a grey picture that is white where the mask asks for repainting."""
    if not image.has_transparency_data:
        return image.convert("L")
    pixels = np.asarray(image.convert("RGBA"))
    alpha = pixels[..., 3]
    clear = alpha <= alpha.max() // 2
    if not clear.any():
        return image.convert("L")
    if not clear.all():
        colours, shares = _main_colours(pixels[~clear])
        flat = shares.sum() > FLAT_SHARE
        edge = np.concatenate([clear[0], clear[-1], clear[:, 0], clear[:, -1]])
        if flat and clear.mean() > MIN_CLEAR_AREA and edge.mean() > MIN_CLEAR_EDGE:
            return Image.fromarray(~clear).convert("L")
        if flat and {0, 0xFFF} <= set(colours[:2]) and clear.mean() < MAX_STRAY_SHARE:
            return Image.fromarray(np.where(clear, 0, np.asarray(image.convert("L"))))
    return holes(image)


def holes(image: Image.Image) -> Image.Image:
    return ImageOps.invert(image.convert("RGBA").getchannel("A"))


def has_white(mask: Image.Image) -> bool:
    return cast(int, mask.getextrema()[1]) >= 128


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


def _main_colours(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the commonest colours, with four bits to a channel, and their shares."""
    red, green, blue = (pixels[:: 1 + len(pixels) // MAX_SAMPLES, :3].astype(int) >> 4).T
    counts = np.bincount(red << 8 | green << 4 | blue, minlength=1 << 12)
    colours = counts.argsort()[::-1][: min(MAX_STROKE_COLOURS, np.count_nonzero(counts))]
    return colours, counts[colours] / len(red)
