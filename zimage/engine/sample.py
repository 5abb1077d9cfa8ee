"""One pass's steps, from its first latent to its last."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from zimage.engine.denoiser import Control, Denoiser
from zimage.engine.editing import Edit, StartNoise
from zimage.engine.observers import Observer, Step
from zimage.engine.pixels import to_pil
from zimage.engine.runner import ModelRunner
from zimage.model.positions import PATCH, patchify, unpatchify
from zimage.request.resolved import Pass
from zimage.sampling import progressive
from zimage.sampling.caching import cached
from zimage.sampling.denoising import Denoise, Prediction
from zimage.sampling.guidance import guided
from zimage.sampling.noise import draw_noise, jittered
from zimage.sampling.samplers import SAMPLERS, run_sampler
from zimage.sampling.tiling import Grid, Place, tiled


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What a caller in Python may put in the place of a stage."""

    prompt_embeds: Tensor | None = None
    negative_prompt_embeds: Tensor | None = None
    noise: StartNoise | None = None
    generator: torch.Generator | None = None
    """With `noise`, it gives any later random numbers in the seed's place."""
    decode: bool = True


def sample(
    runner: ModelRunner, this: Pass, prompt: str, edit: Edit, observer: Observer, overrides: Overrides
) -> Tensor:
    """Returns the pass's finished latent, [channels, height, width]."""
    sigmas, small = list(this.sigmas), this.small_steps
    latent = edit.start_latent()
    captions = _captions(runner, this, prompt, overrides)
    sampling = Sampling(runner, this, edit, observer, captions, edit.control_latent(), overrides.generator)
    edit.prepare_paste()
    runner.networks.follow(runner.plan)  # Any blocks that made room for the VAE come back.
    with observer.sampling(runner.device, this.steps):
        if small:
            half_size = sampling.run(progressive.shrink_noise(latent, PATCH), sigmas[: small + 1], 0)
            latent, sigmas[small] = progressive.grow(half_size, sigmas[small], edit.noise)
        if not observer.wants_to_stop():
            latent = sampling.run(latent, sigmas[small:], small)
    return runner.finite(latent, "diffusion transformer")


class Captions(NamedTuple):
    prompt: Tensor
    for_guidance: Tensor | None
    for_nag: Tensor | None


def _captions(runner: ModelRunner, this: Pass, prompt: str, overrides: Overrides) -> Captions:
    embeds, negative_embeds = overrides.prompt_embeds, overrides.negative_prompt_embeds
    if this.variety:
        text = runner.prompts.encode(prompt) if embeds is None else embeds
        embeds = jittered(text, this.variety, overrides.generator)
    caption = runner.prompts.caption(prompt, embeds)
    for_guidance = for_nag = None
    if this.guidance:
        for_guidance = runner.prompts.caption(this.guidance.negative_prompt, negative_embeds)
    if this.nag:
        # Each of the prompt's tokens is steered away from the negative prompt's token in the same place.
        tokens = len(runner.checkpoint.tokenize(prompt) if embeds is None else embeds)
        for_nag = runner.prompts.caption(this.nag.negative_prompt, negative_embeds, min_tokens=tokens)
    return Captions(caption, for_guidance, for_nag)


class _Stopped(Exception):
    """It carries the latent at which an observer ended the sampling."""


@dataclass(frozen=True)
class Sampling:
    runner: ModelRunner
    this: Pass
    edit: Edit
    observer: Observer
    captions: Captions
    control_latent: Tensor | None
    generator: torch.Generator | None

    def run(self, latent: Tensor, sigmas: list[float], first_step: int) -> Tensor:
        """Takes a latent from the first sigma to the last. The sampler works on its patches."""
        grid = latent.shape[1] // PATCH, latent.shape[2] // PATCH
        to_latent = functools.partial(unpatchify, rows=grid[0], columns=grid[1])

        def after_step(index: int, x: Tensor, prediction: Prediction) -> Tensor:
            x = self.edit.restore_unmasked(x, sigmas[index + 1])

            def denoised() -> Tensor:
                return to_latent(self.edit.restore_unmasked(prediction.denoised, 0))

            def preview() -> Image.Image:
                return to_pil(self.runner.autoencoder.preview(denoised()))

            changed = self.observer.step(
                Step(first_step + index, sigmas[index], lambda: to_latent(x), denoised, preview)
            )
            x = x if changed is None else patchify(changed)
            if self.observer.wants_to_stop():
                raise _Stopped(x)
            return x

        def noise() -> Tensor:
            return patchify(draw_noise(latent.shape, self.generator, latent.device))

        sampler, denoise = SAMPLERS[self.this.sampler], self._denoise(grid, sigmas)
        try:
            x = run_sampler(sampler, denoise, patchify(latent), sigmas, after_step, noise, self.edit.restore_unmasked)
        except _Stopped as stopped:
            [x] = stopped.args
        return to_latent(x)

    def _denoise(self, grid: Grid, sigmas: list[float]) -> Denoise:
        """Wraps the transformer in the pass's guidance, then in its tiles, and then in its cache."""
        this, captions = self.this, self.captions
        side = this.tile // (PATCH * self.runner.autoencoder.zoom) or max(grid)
        tile = min(side, grid[0]), min(side, grid[1])
        denoiser = Denoiser(self.runner, tile, sigmas, controlled=self.control_latent is not None)
        control_grid = None if self.control_latent is None else patchify(self.control_latent).unflatten(0, grid)
        nag = None
        if this.nag and captions.for_nag is not None:
            nag = denoiser.nag(captions.prompt, captions.for_nag, this.nag.scale)

        def denoise_at(place: Place) -> Denoise:
            control = (
                None if control_grid is None else Control(control_grid[place].flatten(0, 1), this.control_strength)
            )
            positive = denoiser.for_caption(captions.prompt, control, nag)
            if not this.guidance or captions.for_guidance is None:
                return positive
            negative = denoiser.for_caption(captions.for_guidance, control)
            return guided(positive, negative, this.guidance.scale, this.guidance.until, this.guidance.max_growth)

        denoise = tiled(denoise_at, grid, tile)
        return cached(denoise, sigmas) if this.cached else denoise
