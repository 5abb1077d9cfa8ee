"""From a picture's settings to its passes. Nothing else decides which setting applies to which pass."""

import functools
import math
from dataclasses import replace

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.pictures.fitting import has_shape
from zimage.request.inputs import InputImage
from zimage.request.kinds import SIZE_MULTIPLE
from zimage.request.request import NO_NAG, in_whole_steps
from zimage.request.resolved import AttentionGuidance, Guidance, Pass, Resolved, Size, Variation
from zimage.request.seeds import NO_SEED
from zimage.sampling.caching import MIN_CACHED_STEPS
from zimage.sampling.denoising import model_times
from zimage.sampling.progressive import count_small_steps
from zimage.sampling.samplers import SAMPLERS
from zimage.sampling.schedules import SCHEDULERS, get_schedule, scheduled_sigmas, shifted
from zimage.sampling.tiling import count_tiles

# The model was trained on sides of up to so many times its default.
KNOWN_ZOOM = 2
# A strength near 0 would otherwise ask for a schedule without end.
MAX_SCHEDULE = 10_000


def plan_passes(settings: Resolved, checkpoint: Checkpoint) -> tuple[Pass, ...]:
    passes = [_first_pass(settings, checkpoint)]
    if settings.hires:
        passes.append(_hires_pass(settings))
    # A variation turns the noise of the first pass that has steps. A photo that is only enlarged has none in its first.
    for index, each in enumerate(passes):
        if each.steps and settings.variation:
            passes[index] = replace(each, variation=Variation(settings.variation, settings.variation_seed))
            break
    return tuple(passes)


def enlarged_size(settings: Resolved) -> Size:
    width, height = (
        round(side * settings.hires / SIZE_MULTIPLE) * SIZE_MULTIPLE for side in (settings.width, settings.height)
    )
    return width, height


def is_larger_than_trained(size: Size, checkpoint: Checkpoint) -> bool:
    return math.prod(size) > (KNOWN_ZOOM * checkpoint.default_size) ** 2


def with_whole_steps(settings: Resolved) -> Resolved:
    """Rounds the strengths up to whole steps, as diffusers does."""
    if not settings.denoise:
        settings = replace(settings, strength=in_whole_steps(settings.strength, settings.steps))
    if settings.hires_steps:  # Those are whole already.
        return settings
    return replace(settings, hires_strength=in_whole_steps(settings.hires_strength, settings.steps))


def _first_pass(settings: Resolved, checkpoint: Checkpoint) -> Pass:
    width, height = crop = settings.width, settings.height
    size = width + -width % SIZE_MULTIPLE, height + -height % SIZE_MULTIPLE
    strength = settings.denoise or (settings.strength if settings.init_image else 1)
    control_inpaints = bool(settings.mask) and settings.uses_control_net and checkpoint.control_can_inpaint
    first = Pass(
        size=size,
        crop=size if settings.repaints else crop,
        from_picture=bool(settings.init_image) and not (control_inpaints and strength == 1),
        stretches=_stretches(settings, size, settings.init_image, settings.control_image),
    )
    if settings.denoise and not settings.sigmas:
        sigmas = _end_of_schedule(settings.steps, settings.shift, settings.scheduler, settings.denoise)
    else:
        sigmas = _sigmas(settings.steps, settings.shift, settings.scheduler, settings.sigmas, strength)
    if len(sigmas) == 1:
        return first
    if first.from_picture:
        first = replace(first, from_mean=bool(settings.denoise))
    elif settings.denoise or SCHEDULERS[settings.scheduler].starts_below_one:
        # ComfyUI, whose settings these are, scales the noise to the first sigma. diffusers does not, for `sigmas`.
        first = replace(first, noise_scale=sigmas[0])
    zoom = checkpoint.vae.config.zoom
    small_steps = count_small_steps(sigmas, size[1] // zoom, size[0] // zoom) if settings.progressive else 0
    first = replace(first, small_steps=small_steps, control_inpaints=control_inpaints, mask_fit=settings.mask_fit)
    if settings.repaints:
        fills_mask = settings.mask_fill == "surroundings" and strength < 1
        first = replace(first, mask_blur=settings.mask_blur, fills_mask=fills_mask)
    # A photo that is to be enlarged is redrawn at its own size, which may already be too large for the model.
    is_tiled = first.from_picture and is_larger_than_trained(size, checkpoint)
    return _with_steps(first, settings, sigmas, settings.sampler, settings.hires_tile if is_tiled else 0)


def _hires_pass(settings: Resolved) -> Pass:
    size = enlarged_size(settings)
    hires = Pass(size=size, crop=size, from_picture=True)
    sigmas = _hires_sigmas(settings)
    if len(sigmas) == 1:
        return hires
    hires = replace(hires, stretches=_stretches(settings, size, settings.control_image))
    if settings.hires_seed != NO_SEED:
        hires = replace(hires, from_mean=True, seed=settings.hires_seed)
    return _with_steps(hires, settings, sigmas, settings.hires_sampler or settings.sampler, settings.hires_tile)


def _stretches(settings: Resolved, size: Size, *pictures: InputImage | None) -> bool:
    if settings.repaints:  # The edit goes back into the whole photo, so nothing may be cropped.
        return True
    return settings.image_fit == "stretch" and not all(has_shape(each.image, size) for each in pictures if each)


def _hires_sigmas(settings: Resolved) -> tuple[float, ...]:
    scheduler, strength = settings.hires_scheduler or settings.scheduler, settings.hires_strength
    if settings.hires_steps and strength:
        return _end_of_schedule(settings.hires_steps, settings.shift, scheduler, strength)
    levels = () if settings.hires_scheduler else settings.sigmas
    return _sigmas(settings.steps, settings.shift, scheduler, levels, strength)


def _end_of_schedule(steps: int, shift: float, scheduler: str, share: float) -> tuple[float, ...]:
    """As in ComfyUI, all of the steps run, and they are the last `share` of a longer schedule."""
    whole = _sigmas(int(min(steps / share, MAX_SCHEDULE)), shift, scheduler, (), 1)
    return whole if share == 1 else whole[-steps - 1 :]


def _with_steps(base: Pass, settings: Resolved, sigmas: tuple[float, ...], sampler: str, tile: int) -> Pass:
    steps, traits = len(sigmas) - 1, SAMPLERS[sampler]
    if traits.starts_below_one and sigmas[0] >= 1:
        sigmas = (max(shifted(0.9999, settings.shift), (1 + sigmas[1]) / 2), *sigmas[1:])
    # The small steps and the others are separate runs of the sampler, and the last step of all is always Euler's.
    longest_run = max(base.small_steps, steps - base.small_steps - 1)
    if 0 < tile < max(base.size):
        base = replace(base, tile=tile, tile_count=_tile_count(base.size, tile))
    return replace(
        base,
        sigmas=sigmas,
        sampler=sampler if longest_run > traits.first_steps_as_euler else "euler",
        guidance=_guidance(settings, sigmas),
        nag=None if settings.nag == NO_NAG else AttentionGuidance(settings.nag, settings.negative_prompt),
        variety=settings.variety,
        cached=settings.cache and steps >= MIN_CACHED_STEPS and not traits.adds_noise,
        control_strength=settings.control_strength if settings.uses_control_net else 0,
    )


def _tile_count(size: Size, tile: int) -> int:
    width, height = (side // SIZE_MULTIPLE for side in size)
    return count_tiles((height, width), max(1, tile // SIZE_MULTIPLE))


@functools.lru_cache(maxsize=64)
def _sigmas(steps: int, shift: float, scheduler: str, levels: tuple[float, ...], strength: float) -> tuple[float, ...]:
    if levels:
        return tuple(get_schedule(steps, shift, levels, strength))
    return tuple(scheduled_sigmas(scheduler, steps, shift, strength))


def _guidance(settings: Resolved, sigmas: tuple[float, ...]) -> Guidance | None:
    if not settings.guidance:
        return None
    first_time, last_time = model_times([sigmas[0], sigmas[-2]]).tolist()
    if first_time > settings.cfg_truncation:
        return None
    until = settings.cfg_truncation if last_time > settings.cfg_truncation else math.inf
    return Guidance(settings.guidance, settings.negative_prompt, until, settings.cfg_normalization or math.inf)
