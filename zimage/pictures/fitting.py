"""The size at which a photo is worked on."""

import math

from PIL import Image, ImageOps

from zimage.request.kinds import MAX_SIZE, SIZE_MULTIPLE

LANCZOS = Image.Resampling.LANCZOS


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
    nearly_the_shape = abs(image.width * size[1] - image.height * size[0]) <= SIZE_MULTIPLE * max(image.size)
    return image.resize(size, LANCZOS) if stretch or nearly_the_shape else ImageOps.fit(image, size, LANCZOS)
