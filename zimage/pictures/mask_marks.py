"""Which part of a mask is to be repainted: the white, the clear or the opaque one. docs/edits.md has the rules."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from PIL import Image, ImageOps

from zimage.errors import InputError
from zimage.request.inputs import InputImage

# A hole takes up less of the mask's edge than the first share, and a clear layer more than the second.
MAX_HOLE_EDGE, MIN_LAYER_EDGE = 0.4, 0.6
# Lossy files and soft brushes leave a few pixels between black and white, and move the others by a few levels.
PURE_SHARE, PURE_LEVELS = 0.97, 16
# In a mask that is white on black, fewer clear pixels than this are an image editor's accident.
MAX_STRAY_SHARE = 0.01
# A cut-out is compared with its photo at this size, where they may differ by so many levels on average.
COMPARED_SIDE, MAX_DIFFERENCE = 128, 4


class MarkedMask(NamedTuple):
    mask: InputImage
    """It is grey, and white where the photo is repainted."""
    marks: str
    """Which part of the given mask that was."""
    is_cut_out: bool
    """Whether the mask is the photo's own subject, whose background is repainted."""


def read_mask(mask: InputImage, photo: InputImage, marks: str | None) -> MarkedMask:
    """Both pictures have been decoded. With no `marks`, a mask that could mean either of two parts is refused."""
    layer, name = mask.image, mask.name or "`mask`"
    is_own = layer.mode == "RGBA" and marks in (None, "clear") and _is_erased_from(photo, layer)
    marks = marks or ("clear" if is_own else _plain_marks(layer))
    if not marks:
        raise InputError(
            f"{name} has a painted part and a clear part, and either could be the one to repaint; "
            "say which with `mask_marks=opaque` or `mask_marks=clear`"
        )
    if layer.mode == "L" and marks != "white":
        raise InputError(f"{name} has no clear part, which `mask_marks={marks}` needs; try `mask_marks=white`")
    grey = layer if layer.mode == "L" else _marked_part(layer, marks)
    marked = mask if grey is layer else replace(mask, pixels=grey)
    if not marked.white_box:
        if marks == "opaque":
            raise InputError(f"{name} is clear all over; paint the part to redraw, or give `mask_marks=clear`")
        raise InputError(f"{name} has no white and no hole, so it would change nothing; paint the part to redraw white")
    return MarkedMask(marked, marks, is_own and _has_clear_background(layer))


def clear_pixels(layer: Image.Image) -> np.ndarray:
    """Clear is at most half as opaque as the rest, since a brush may itself be translucent."""
    alpha = np.asarray(layer.getchannel("A"))
    return alpha <= alpha.max() // 2


def edge_of(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def _marked_part(layer: Image.Image, marks: str) -> Image.Image:
    alpha = layer.getchannel("A")
    if marks == "clear":
        return ImageOps.invert(alpha)
    if marks == "opaque":
        return Image.fromarray(~clear_pixels(layer)).convert("L")
    most_opaque = max(1, cast(int, alpha.getextrema()[1]))
    coverage = alpha.point(lambda value: min(255, 255 * value // most_opaque))
    return Image.composite(layer.convert("L"), Image.new("L", layer.size), coverage)


def _plain_marks(layer: Image.Image) -> str | None:
    """Knows white on black, an erased hole, and white on a clear layer."""
    if layer.mode == "L":
        return "white"
    clear = clear_pixels(layer)
    if clear.all():  # It is a layer on which nothing was painted.
        return "opaque"
    counts = layer.convert("L").histogram(Image.fromarray(~clear))
    black, white = (sum(levels) / sum(counts) for levels in (counts[:PURE_LEVELS], counts[-PURE_LEVELS:]))
    clear_edge = edge_of(clear).mean()
    if white > PURE_SHARE and clear_edge > MIN_LAYER_EDGE:
        return "opaque"
    if black and white:
        is_pure, is_stray = black + white > PURE_SHARE, clear.mean() < MAX_STRAY_SHARE
        if is_pure and is_stray:
            return "white"
        if is_pure or is_stray:  # It may be white on black, softly brushed or with a part erased.
            return None
    return "clear" if clear.any() and clear_edge < MAX_HOLE_EDGE else None


def _is_erased_from(photo: InputImage, layer: Image.Image) -> bool:
    """Returns whether the mask is the photo itself, with a part erased."""
    if photo.alpha is not None and photo.alpha.tobytes() == layer.getchannel("A").tobytes():
        # The two are clear alike, but the mask may still be a silhouette of the photo.
        on_white = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
        if on_white.convert("RGB").tobytes() == photo.image.tobytes():
            return True
    size = min(COMPARED_SIDE, layer.width), min(COMPARED_SIDE, layer.height)
    small_layer, small_photo = (np.asarray(each.resize(size, Image.Resampling.BOX)) for each in (layer, photo.image))
    solid = small_layer[..., 3] == 255
    if not solid.any():
        return False
    colours = small_layer[solid, :3].astype(float)
    difference = np.abs(colours - small_photo[solid]).mean()
    # Strokes of one colour can match a plain part of the photo by chance, so the shading must match too.
    shading = np.abs(colours - colours.mean(0)).mean()
    return bool(difference < min(MAX_DIFFERENCE, shading / 2))


def _has_clear_background(layer: Image.Image) -> bool:
    """A subject may reach any edge, but its background still has two corners or more. A hole has at most one."""
    corners = clear_pixels(layer)[[0, 0, -1, -1], [0, -1, 0, -1]]
    return bool(corners.sum() >= 2)
