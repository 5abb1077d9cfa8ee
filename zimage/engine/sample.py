"""From noise to a finished latent."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from zimage.engine.denoiser import Control, Denoiser
from zimage.engine.editing import Edit, StartNoise
from zimage.engine.observers import Observer, Step
from zimage.engine.runner import ModelRunner
from zimage.model.positions import PATCH, patchify, unpatchify
from zimage.request.request import Resolved
from zimage.sampling import progressive
from zimage.sampling.caching import cached
from zimage.sampling.denoising import Denoise, Prediction
from zimage.sampling.guidance import guided
from zimage.sampling.noise import draw_noise, jittered
from zimage.sampling.samplers import SAMPLERS, run_sampler
from zimage.sampling.schedules import get_schedule, scheduler_levels, shifted
from zimage.sampling.tiling import Grid, tiled


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What a caller in Python may put in the place of a stage."""

    prompt_embeds: Tensor | None = None
    negative_prompt_embeds: Tensor | None = None
    noise: StartNoise | None = None
    generator: torch.Generator | None = None
    """With `noise`, it gives any later random numbers in the seed's place."""
    decode: bool = True


def schedule_of(request: Resolved) -> list[float]:
    levels = request.sigmas or scheduler_levels(request.scheduler, request.steps, request.shift)
    sigmas = get_schedule(request.steps, request.shift, levels, request.strength if request.init_image else 1)
    if request.sampler == "dpmpp_2m_sde" and sigmas[0] >= 1:
        sigmas[0] = max(shifted(0.9999, request.shift), (1 + sigmas[1]) / 2)
    return sigmas


def sample(runner: ModelRunner, request: Resolved, edit: Edit, observer: Observer, overrides: Overrides) -> Tensor:
    """Returns the finished latent, [channels, height, width]."""
    sigmas = schedule_of(request)
    latent = edit.start_latent(sigmas[0])
    embeds = overrides.prompt_embeds
    if request.variety:
        text = runner.prompts.encode(request.prompt) if embeds is None else embeds
        embeds = jittered(text, request.variety, overrides.generator)
    captions = [runner.prompts.caption(request.prompt, embeds)]
    if request.guidance:
        captions.append(runner.prompts.caption(request.negative_prompt, overrides.negative_prompt_embeds))
    sampling = Sampling(runner, request, edit, observer, captions, edit.control(), overrides.generator)
    small = progressive.count_small_steps(sigmas, *latent.shape[1:]) if request.progressive else 0
    with edit.preparing_the_end(), observer.sampling(runner.device, len(sigmas) - 1):
        if small:
            half_size = sampling.run(progressive.shrink_noise(latent, PATCH), sigmas[: small + 1], 0)
            latent, sigmas[small] = progressive.grow(half_size, sigmas[small], latent)
        if not observer.wants_to_stop():
            latent = sampling.run(latent, sigmas[small:], small)
    return runner.finite(latent, "diffusion transformer")


class _Stopped(Exception):
    """It carries the latent at which an observer ended the sampling."""


@dataclass(frozen=True)
class Sampling:
    runner: ModelRunner
    request: Resolved
    edit: Edit
    observer: Observer
    captions: list[Tensor]
    control: Control | None
    generator: torch.Generator | None

    def run(self, latent: Tensor, sigmas: list[float], first_step: int) -> Tensor:
        """Takes a latent from the first sigma to the last. The sampler works on its patches."""
        grid = latent.shape[1] // PATCH, latent.shape[2] // PATCH
        to_latent = functools.partial(unpatchify, rows=grid[0], columns=grid[1])

        def after_step(index: int, x: Tensor, prediction: Prediction) -> Tensor:
            x = self.edit.restore_unmasked(x, sigmas[index + 1])
            step = Step(
                first_step + index,
                sigmas[index],
                latent=lambda: to_latent(x),
                denoised=lambda: to_latent(self.edit.restore_unmasked(prediction.denoised, 0)),
            )
            changed = self.observer.step(step)
            x = x if changed is None else patchify(changed)
            if self.observer.wants_to_stop():
                raise _Stopped(x)
            return x

        def noise() -> Tensor:
            return patchify(draw_noise(latent.shape, self.generator, latent.device))

        request = self.request
        side = request.hires_tile // (PATCH * self.runner.autoencoder.zoom) or max(grid)
        denoise = tiled(functools.partial(self._guided, sigmas), grid, side)
        denoise = cached(denoise, sigmas) if request.cache else denoise
        try:
            return to_latent(
                run_sampler(SAMPLERS[request.sampler], denoise, patchify(latent), sigmas, after_step, noise)
            )
        except _Stopped as stopped:
            return to_latent(stopped.args[0])

    def _guided(self, sigmas: list[float], grid: Grid) -> Denoise:
        request = self.request
        denoise, *negative = map(Denoiser(self.runner, grid, sigmas, self.control).for_caption, self.captions)
        if not negative:
            return denoise
        return guided(denoise, negative[0], request.guidance, request.cfg_truncation, request.cfg_normalization)
