"""From what was asked to what a model will draw."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.errors import InputError
from zimage.pictures.fitting import working_size
from zimage.pictures.reading import decode_images
from zimage.request.inputs import InputLora, LoadedLora
from zimage.request.kinds import MAX_SIZE
from zimage.request.lora_tags import refuse_tags
from zimage.request.request import MASKED_STRENGTH, MIN_CACHED_STEPS, Request, Resolved
from zimage.request.seeds import random_seed


def resolve(request: Request, checkpoint: Checkpoint, read_lora: Callable[[Path], LoadedLora]) -> Resolved:
    """Fills in every default, and refuses what this model cannot draw."""
    request.check_combination()
    refuse_tags(request)
    if request.control_image and not checkpoint.control:
        raise InputError("a control image needs a ControlNet; give one with `control_net`")
    request = decode_images(request)

    values: dict[str, Any] = {name: each.default for name, each in Request.settings().items()}
    values |= checkpoint.defaults._asdict() | {"seed": random_seed()}
    if request.mask:
        values["strength"] = MASKED_STRENGTH
    values |= request.given()
    values["width"], values["height"] = _size(request, checkpoint.default_size)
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
    Request(negative_prompt=values["negative_prompt"], guidance=values["guidance"]).check_combination()

    resolved = Resolved(**values)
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


def _size(request: Request, default_side: int) -> tuple[int, int]:
    if picture := request.init_image or request.control_image:
        # Enlarging a photo starts from all its pixels.
        max_pixels = MAX_SIZE**2 if request.init_image and request.hires else default_side**2
        return working_size(picture.image.size, request.width, request.height, max_pixels)
    return request.width or default_side, request.height or default_side
