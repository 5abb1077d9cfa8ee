"""From what was asked to what a model will draw."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.errors import InputError
from zimage.notices import tell_once
from zimage.pictures.fitting import working_size
from zimage.pictures.framing import extended_size, masked_box
from zimage.pictures.reading import decode_images
from zimage.request.inputs import InputLora, LoadedLora
from zimage.request.kinds import MAX_SIZE
from zimage.request.lora_tags import refuse_tags
from zimage.request.request import MASKED_STRENGTH, MIN_CACHED_STEPS, Request, Resolved
from zimage.request.seeds import random_seed

# The model was trained on sides of up to so many times its default.
KNOWN_ZOOM = 2
MIN_TILE = 64


def resolve(request: Request, checkpoint: Checkpoint, read_lora: Callable[[Path], LoadedLora]) -> Resolved:
    """Fills in every default, and refuses what this model cannot draw."""
    request.check_combination()
    refuse_tags(request)
    if request.control_image and not checkpoint.control:
        raise InputError("a control image needs a ControlNet; give one with `control_net`")
    request = decode_images(request)

    values: dict[str, Any] = {name: each.default for name, each in Request.settings().items()}
    values |= checkpoint.defaults._asdict() | {"seed": random_seed()}
    if request.repaints or request.hires:
        values["strength"] = MASKED_STRENGTH if request.repaints else 0
    values |= request.given()
    values["width"], values["height"] = _size(request, checkpoint.default_size, values["mask_padding"])
    if request.sigmas:
        values["steps"] = len(request.sigmas)
    values["loras"] = tuple(
        InputLora(
            read_lora(lora.source) if isinstance(lora.source, Path) else lora.source,
            1.0 if lora.strength is None else lora.strength,
        )
        for lora in request.loras or ()
        if lora.strength != 0
    )
    if values["negative_prompt"] and not values["guidance"]:
        tell_once("The negative prompt has no effect without `guidance>0`.")
        values["negative_prompt"] = ""

    resolved = Resolved(**values)
    past_known = math.prod(resolved.final_size) > (KNOWN_ZOOM * checkpoint.default_size) ** 2
    if request.hires and request.hires_tile is None and request.init_image and past_known and not request.control_image:
        resolved = replace(resolved, hires_tile=checkpoint.default_size)
    if 0 < resolved.hires_tile < MIN_TILE:
        raise InputError(f"`hires_tile` {resolved.hires_tile} is too small; try {checkpoint.default_size}")
    if resolved.cache and resolved.steps_that_run < MIN_CACHED_STEPS:
        raise InputError(
            f"`cache` is for schedules of {MIN_CACHED_STEPS} steps or more, such as the base model's, and this one has "
            f"{resolved.steps_that_run}; try `progressive` instead"
        )
    for size in (resolved.size, resolved.final_size):
        checkpoint.latent_shape(*size)
    if resolved.images or resolved.hires:
        _ = checkpoint.vae_encoder  # A VAE that lacks one is refused now.
    return resolved


def _size(request: Request, default_side: int, padding: int) -> tuple[int, int]:
    width, height = request.width, request.height
    if request.init_image and request.outpaint:
        return working_size(
            extended_size(request.init_image.image.size, request.outpaint), width, height, default_side**2
        )
    if request.init_image and request.mask and request.only_masked:
        left, top, right, bottom = masked_box(request.mask.image, request.init_image.image.size, padding)
        # Unlike a whole photo, the part is enlarged. The factor is whole, so that its shape stays exact.
        return working_size((MAX_SIZE * (right - left), MAX_SIZE * (bottom - top)), width, height, default_side**2)
    if picture := request.init_image or request.control_image:
        # Enlarging a photo starts from all its pixels.
        max_pixels = MAX_SIZE**2 if request.init_image and request.hires else default_side**2
        return working_size(picture.image.size, width, height, max_pixels)
    return width or default_side, height or default_side
