"""How release 0.2.0 read a mask that has a clear part. It guessed by colour, and its records do not say what."""

import numpy as np
from PIL import Image

from zimage.pictures.mask_marks import clear_pixels, edge_of

# A clear layer was clear over most of its area and of its edge, and what was painted on it had few colours.
MIN_CLEAR_AREA, MIN_CLEAR_EDGE = 0.5, 0.6
MAX_STROKE_COLOURS = 8
FLAT_SHARE = 0.97
MAX_STRAY_SHARE = 0.01
MAX_SAMPLES = 100_000
BLACK, WHITE = 0x000, 0xFFF


def guessed_marks(mask: Image.Image) -> str:
    """Returns the `mask_marks` that read a decoded mask as that release did."""
    if mask.mode == "L":
        return "white"
    clear = clear_pixels(mask)
    if not clear.any():
        return "white"
    if clear.all():
        return "clear"
    colours, shares = _main_colours(np.asarray(mask)[~clear])
    is_flat = shares.sum() > FLAT_SHARE
    if is_flat and clear.mean() > MIN_CLEAR_AREA and edge_of(clear).mean() > MIN_CLEAR_EDGE:
        return "opaque"
    if is_flat and {BLACK, WHITE} <= set(colours[:2]) and clear.mean() < MAX_STRAY_SHARE:
        return "white"
    return "clear"


def _main_colours(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the commonest colours, with four bits to a channel, and their shares."""
    red, green, blue = (pixels[:: 1 + len(pixels) // MAX_SAMPLES, :3].astype(int) >> 4).T
    counts = np.bincount(red << 8 | green << 4 | blue, minlength=1 << 12)
    colours = counts.argsort()[::-1][: min(MAX_STROKE_COLOURS, np.count_nonzero(counts))]
    return colours, counts[colours] / len(red)
