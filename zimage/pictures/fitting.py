"""The size at which a photo is worked on."""

import math

from PIL import Image, ImageOps

from zimage.pictures.threads import THREADS, in_parallel
from zimage.request.kinds import MAX_SIZE, SIZE_MULTIPLE

LANCZOS = Image.Resampling.LANCZOS
MIN_SHARED_PIXELS = 1 << 21
Box = tuple[int, int, int, int]


def working_size(size: tuple[int, int], width: int | None, height: int | None, max_pixels: int) -> tuple[int, int]:
    """What is not given follows the photo's shape. With neither, it is shrunk to `max_pixels`, but never enlarged."""
    if width:
        scale = width / size[0]
    elif height:
        scale = height / size[1]
    else:
        scale = min(1, math.sqrt(max_pixels / math.prod(size)), MAX_SIZE / max(size))
    across, down = (max(1, int(side * scale / SIZE_MULTIPLE + 1e-6)) * SIZE_MULTIPLE for side in size)
    return width or across, height or down


def fitted(image: Image.Image, size: tuple[int, int], stretch: bool) -> Image.Image:
    """Returns the picture at this size. Unless it may be stretched, it is cropped to the shape."""
    return resized(image, size) if stretch or has_shape(image, size) else ImageOps.fit(image, size, LANCZOS)


def has_shape(image: Image.Image, size: tuple[int, int]) -> bool:
    """Returns whether the shapes differ by no more than rounding a side to a whole patch could make them."""
    return abs(image.width * size[1] - image.height * size[0]) <= SIZE_MULTIPLE * max(image.size)


def resized(
    image: Image.Image, size: tuple[int, int], method: Image.Resampling = LANCZOS, box: Box | None = None
) -> Image.Image:
    """Returns `image.resize(size, method).crop(box)`, made on several threads.

    Rows do not meet in the pass across, nor columns in the pass down. Pillow takes the passes in this order too, but
    for some tall pictures, whose rounding then differs.
    """
    left, top, right, bottom = box or (0, 0, *size)
    if max(math.prod(size), math.prod(image.size)) < MIN_SHARED_PIXELS:
        return image.resize(size, method).crop((left, top, right, bottom))
    across = Image.new(image.mode, (right - left, image.height), None)
    result = Image.new(image.mode, (right - left, bottom - top), None)

    def resize_rows(rows: range) -> None:
        strip = image.resize((size[0], len(rows)), method, (0, rows.start, image.width, rows.stop))
        across.paste(strip, (-left, rows.start))

    def resize_columns(columns: range) -> None:
        strip = across.crop((columns.start, 0, columns.stop, image.height)).resize((len(columns), size[1]), method)
        result.paste(strip, (columns.start, -top))

    in_parallel(resize_rows, _strips(image.height))
    in_parallel(resize_columns, _strips(right - left))
    return result


def _strips(length: int) -> list[range]:
    step = math.ceil(length / THREADS)
    return [range(start, min(start + step, length)) for start in range(0, length, step)]
