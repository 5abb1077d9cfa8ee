"""The part of a photo, or the larger canvas, that an edit works on."""

import math

from PIL import Image, ImageFilter, ImageOps

from zimage.pictures.fitting import Box
from zimage.request.inputs import InputImage

Size = tuple[int, int]
FILL_SHRINK = 16


def extended_size(size: Size, margins: Box) -> Size:
    left, top, right, bottom = margins
    return left + size[0] + right, top + size[1] + bottom


def extended(photo: Image.Image, mask: Image.Image | None, margins: Box) -> tuple[Image.Image, Image.Image]:
    """Returns the photo on its larger canvas, and a mask that also has the margins. They start as its blurred edges."""
    import numpy as np

    size = extended_size(photo.size, margins)
    left, top, right, bottom = (math.ceil(margin / FILL_SHRINK) for margin in margins)
    small = np.pad(np.asarray(photo.reduce(FILL_SHRINK)), ((top, bottom), (left, right), (0, 0)), "edge")
    canvas = Image.fromarray(small).filter(ImageFilter.BoxBlur(1)).resize(size, Image.Resampling.BILINEAR)
    canvas.paste(photo, margins[:2])
    inner = mask.resize(photo.size, Image.Resampling.NEAREST) if mask else Image.new("L", photo.size)
    return canvas, ImageOps.expand(inner, margins, 255)


def masked_box(mask: InputImage, size: Size, padding: int, shape: Size | None = None) -> Box:
    """Returns a box around the mask in a photo of this size, widened towards `shape` as far as the photo allows."""
    white_box = mask.white_box or (0, 0, *mask.image.size)
    scaled = [edge * size[index % 2] / mask.image.size[index % 2] for index, edge in enumerate(white_box)]
    lengths = [scaled[axis + 2] - scaled[axis] + 2 * padding for axis in (0, 1)]
    if shape:
        zoom = max(lengths[0] / shape[0], lengths[1] / shape[1])
        lengths = [zoom * side for side in shape]
    (left, right), (top, bottom) = (
        _span((scaled[axis] + scaled[axis + 2]) / 2, lengths[axis], size[axis]) for axis in (0, 1)
    )
    return left, top, right, bottom


def cropped_like(picture: Image.Image, box: Box, size: Size) -> Image.Image:
    """Returns the same part of a picture that has the shape of a photo of this size, but perhaps other pixels."""
    scales = [own / side for own, side in zip(picture.size, size, strict=True)]
    left, top = (math.floor(box[axis] * scales[axis]) for axis in (0, 1))
    right, bottom = (math.ceil(box[axis + 2] * scales[axis]) for axis in (0, 1))
    return picture.crop((left, top, right, bottom))


def _span(middle: float, length: float, limit: int) -> tuple[int, int]:
    whole = min(limit, math.ceil(length))
    start = min(max(0, round(middle - whole / 2)), limit - whole)
    return start, start + whole
