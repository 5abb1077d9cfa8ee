"""Outpainting and only-masked edits are plain masked edits of another photo: a larger canvas, or a part."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from PIL import Image

from zimage.pictures.framing import cropped_like, extended, masked_box
from zimage.request.inputs import InputImage
from zimage.request.request import Resolved


def reframed(request: Resolved) -> tuple[Resolved, Callable[[Image.Image], Image.Image]]:
    """Returns the plain edit, and what makes its result the picture that was asked for."""
    assert request.init_image
    photo, mask = request.init_image.image, request.mask.image if request.mask else None
    if request.outpaint:
        canvas, mask = extended(photo, mask, request.outpaint)
        return _with_pictures(request, {"init_image": canvas, "mask": mask}), lambda picture: picture
    assert mask
    box = masked_box(mask, photo.size, request.mask_padding, request.size)

    def paste_back(part: Image.Image) -> Image.Image:
        whole = photo.copy()
        whole.paste(part, box)
        return whole

    parts = {name: cropped_like(each.image, box, photo.size) for name, each in request.images.items()}
    return _with_pictures(request, parts), paste_back


def _with_pictures(request: Resolved, pictures: dict[str, Image.Image]) -> Resolved:
    changes: dict[str, Any] = {name: InputImage(None, pixels=picture) for name, picture in pictures.items()}
    changes |= {"outpaint": (), "only_masked": False}
    return replace(request, **changes)
