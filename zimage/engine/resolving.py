"""From what was asked to what a model will draw."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.engine.passes import enlarged_size, is_larger_than_trained, plan_passes, with_whole_steps
from zimage.errors import InputError
from zimage.pictures.fitting import Box, working_size
from zimage.pictures.framing import extended_size, masked_box
from zimage.pictures.mask_marks import read_mask
from zimage.pictures.reading import decode_images
from zimage.request.inputs import InputLora, LoadedLora
from zimage.request.kinds import MAX_SIZE
from zimage.request.request import CONTROL_STRENGTH, MASKED_STRENGTH, NO_NAG, Request
from zimage.request.resolved import Resolved, Size
from zimage.request.seeds import random_seed
from zimage.sampling.caching import MIN_CACHED_STEPS

MIN_TILE = 64
# These say what is drawn, and the passes do not show them.
OUTSIDE_PASSES = ("prompt", "seed", "tags_as_words", "outpaint", "mask_marks")
# diffusers code gives these values to turn the settings off.
OFF_IN_DIFFUSERS = {"cfg_normalization": 0, "cfg_truncation": 1}


def resolve(
    request: Request, checkpoint: Checkpoint, read_lora: Callable[[Path], LoadedLora], whole_steps: bool
) -> Resolved:
    """Fills in every default, works out the passes, and refuses what this model cannot draw."""
    request.check()
    request = decode_images(request)
    given = {"seed": random_seed()} | request.given() | {"loras": _loaded_loras(request, read_lora)}
    given |= _mask_settings(request)
    resolved = _with_passes(_with_defaults(given, checkpoint), checkpoint, whole_steps)
    _check(resolved, checkpoint)
    without_effect = _without_effect(given, resolved, checkpoint, whole_steps)
    # A setting that only follows from the mask is nothing that the user asked for.
    notices = tuple(_notice(name, resolved) for name in without_effect if name in request.given())
    is_guided = resolved.guidance or resolved.nag != NO_NAG
    return replace(resolved, notices=notices, negative_prompt=resolved.negative_prompt if is_guided else "")


def _mask_settings(request: Request) -> dict[str, Any]:
    """Returns the mask as white on black, and the settings that follow from how it was painted."""
    if not (request.mask and request.init_image):
        return {}
    mask, marks, is_cut_out = read_mask(request.mask, request.init_image, request.mask_marks)
    # The white of an opaque mask goes without saying, so it is not recorded.
    is_plain = request.mask.image.mode == "L" and marks == "white"
    settings = {"mask": mask, "mask_marks": "" if is_plain else marks}
    if is_cut_out and request.mask_blur is None:
        settings["mask_blur"] = 0
    return settings


def _with_passes(settings: Resolved, checkpoint: Checkpoint, whole_steps: bool) -> Resolved:
    if whole_steps:
        settings = with_whole_steps(settings)
    passes = plan_passes(settings, checkpoint)
    return replace(settings, passes=passes, box=_box(settings, passes[0].size))


def _with_defaults(given: dict[str, Any], checkpoint: Checkpoint) -> Resolved:
    values: dict[str, Any] = {name: each.default for name, each in Request.settings().items()}
    values |= checkpoint.defaults._asdict()
    if "denoise" in given:
        values["strength"] = given["denoise"]
    elif "mask" in given or "outpaint" in given:
        values["strength"] = MASKED_STRENGTH
    elif "hires" in given:
        values["strength"] = 0
    if "control_image" in given:
        values["control_strength"] = CONTROL_STRENGTH
    values |= given
    if "sigmas" in given:
        values |= {"steps": len(given["sigmas"]), "scheduler": "even"}
    settings = Resolved(**values, model_defaults=checkpoint.defaults)
    width, height = _size(settings, checkpoint.default_size)
    settings = replace(settings, width=width, height=height)
    enlarges_photo = settings.hires and settings.init_image
    if enlarges_photo and "hires_tile" not in given and is_larger_than_trained(enlarged_size(settings), checkpoint):
        return replace(settings, hires_tile=checkpoint.default_size)
    return settings


def _loaded_loras(request: Request, read_lora: Callable[[Path], LoadedLora]) -> tuple[InputLora, ...]:
    return tuple(
        InputLora(
            read_lora(lora.source) if isinstance(lora.source, Path) else lora.source,
            1.0 if lora.strength is None else lora.strength,
        )
        for lora in request.loras or ()
        if lora.strength != 0
    )


def _size(settings: Resolved, default_side: int) -> Size:
    """Returns the size of the first picture. A side that was not given is None in the settings."""
    width, height, photo = settings.width, settings.height, settings.init_image
    if photo and settings.outpaint:
        return working_size(extended_size(photo.image.size, settings.outpaint), width, height, default_side**2)
    if photo and settings.mask and settings.only_masked:
        left, top, right, bottom = masked_box(settings.mask, photo.image.size, settings.mask_padding)
        # Unlike a whole photo, the part is enlarged. The factor is whole, so that its shape stays exact.
        return working_size((MAX_SIZE * (right - left), MAX_SIZE * (bottom - top)), width, height, default_side**2)
    if picture := photo or settings.control_image:
        # Enlarging a photo starts from all its pixels.
        max_pixels = MAX_SIZE**2 if photo and settings.hires else default_side**2
        return working_size(picture.image.size, width, height, max_pixels)
    return width or default_side, height or default_side


def _box(settings: Resolved, size: Size) -> Box | None:
    if not (settings.init_image and settings.mask and settings.only_masked):
        return None
    photo_size = settings.init_image.image.size
    box = masked_box(settings.mask, photo_size, settings.mask_padding, size)
    return None if box == (0, 0, *photo_size) else box


def _check(request: Resolved, checkpoint: Checkpoint) -> None:
    """Refuses what this model cannot draw."""
    if request.uses_control_net and not checkpoint.control:
        what = "a control image" if request.control_image else "`control_strength`"
        raise InputError(f"{what} needs a ControlNet; give one with `control_net`")
    if request.uses_control_net and not request.control_image and not checkpoint.control_can_inpaint:
        raise InputError("a ControlNet of version 1 cannot inpaint; give it a `control_image`, or use version 2")
    if 0 < request.hires_tile < MIN_TILE:
        raise InputError(f"`hires_tile` {request.hires_tile} is too small; try {checkpoint.default_size}")
    if request.cache and not any(each.cached for each in request.passes):
        longest = max(each.steps for each in request.passes)
        if longest >= MIN_CACHED_STEPS:
            raise InputError("the sampler adds noise that `cache` cannot foresee; try `sampler=euler`")
        raise InputError(
            f"`cache` is for schedules of {MIN_CACHED_STEPS} steps or more, such as the base model's, and this one has "
            f"{longest}; try `progressive` instead"
        )
    for each in request.passes:
        checkpoint.latent_shape(*each.size)
        if not (each.steps or each.from_picture):
            raise InputError("`sigmas` are too small to make a step; start them at 1")
    if request.images or request.hires:
        _ = checkpoint.vae_encoder  # A VAE that lacks one is refused now.
    for setting, prompt in request.prompts.items():
        checkpoint.check_prompt(prompt, setting)


def _without_effect(
    given: dict[str, Any], resolved: Resolved, checkpoint: Checkpoint, whole_steps: bool
) -> Iterator[str]:
    """Yields each setting that was given a value other than its default, and whose passes are the same without it."""
    if not resolved.total_steps:
        yield from (name for name in ("prompt", "loras") if given.get(name))
    if resolved.tags_as_words and not resolved.lora_tags:
        yield "tags_as_words"
    for name, value in given.items():
        if name in OUTSIDE_PASSES or not Request.settings()[name].kind.is_plain or OFF_IN_DIFFUSERS.get(name) == value:
            continue
        without = _with_defaults({other: each for other, each in given.items() if other != name}, checkpoint)
        if getattr(without, name) == value:
            continue
        without = _with_passes(without, checkpoint, whole_steps)
        if (without.passes, without.box) == (resolved.passes, resolved.box):
            yield name


def _notice(name: str, request: Resolved) -> str:
    if not request.total_steps:
        return f"`{name}` has no effect, since no step runs at this strength."
    if Request.settings()[name].group == "Guidance" and not request.guidance:
        advice = " On Turbo, use `nag`." if name == "negative_prompt" else ""
        return f"`{name}` has no effect without `guidance>0`.{advice}"
    return f"`{name}` has no effect here: the other settings give the same picture without it."
