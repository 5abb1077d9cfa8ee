"""What the passes work on. Outpainting is a masked edit of a larger canvas, and only-masked one of a part."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

from PIL import Image

from zimage.engine.pixels import Picture, to_pil
from zimage.pictures.framing import cropped_like, extended
from zimage.request.resolved import Resolved


class Inputs(NamedTuple):
    photo: Image.Image | None
    mask: Image.Image | None
    control: Image.Image | None


class Frame(NamedTuple):
    inputs: Inputs
    finish: Callable[[Picture], Picture] = lambda picture: picture
    """It turns the last pass's picture into the one that was asked for."""


def frame_of(request: Resolved, background: Executor) -> Frame:
    inputs = Inputs(
        *(each.image if each else None for each in (request.init_image, request.mask, request.control_image))
    )
    photo, mask, _ = inputs
    if photo and request.outpaint:
        canvas, margins = extended(photo, mask, request.outpaint)
        return Frame(inputs._replace(photo=canvas, mask=margins))
    box = request.box
    if not (photo and box):
        return Frame(inputs)

    copying = background.submit(photo.copy)

    def paste_back(part: Picture) -> Picture:
        whole = copying.result()
        whole.paste(to_pil(part), box)
        return whole

    return Frame(Inputs(*(cropped_like(each, box, photo.size) if each else None for each in inputs)), paste_back)
