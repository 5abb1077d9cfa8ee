"""One picture: encode the text, sample a latent, and decode it."""

import functools
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor

from zimage.engine.denoiser import Control, Denoiser
from zimage.engine.editing import Edit, StartNoise, draw_start_noise
from zimage.engine.observers import Observer, Step
from zimage.engine.pixels import to_pil
from zimage.engine.runner import ModelRunner
from zimage.model.positions import PATCH, patchify, unpatchify
from zimage.pictures.fitting import resized
from zimage.request.inputs import InputImage
from zimage.request.request import Resolved
from zimage.sampling import progressive
from zimage.sampling.caching import cached
from zimage.sampling.denoising import Denoise, Prediction
from zimage.sampling.guidance import guided
from zimage.sampling.noise import seeded
from zimage.sampling.samplers import SAMPLERS
from zimage.sampling.schedules import get_schedule


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What a caller in Python may put in the place of a stage."""

    prompt_embeds: Tensor | None = None
    negative_prompt_embeds: Tensor | None = None
    noise: StartNoise | None = None
    generator: torch.Generator | None = None
    """With `noise`, it gives any later random numbers in the seed's place."""
    decode: bool = True


def generate(runner: ModelRunner, request: Resolved, observer: Observer, overrides: Overrides) -> Tensor | Image.Image:
    """Returns the picture, or its latent if that is not to be decoded."""
    generator = overrides.generator if overrides.noise else seeded(request.seed)
    noise = overrides.noise or draw_start_noise(runner, request, generator)
    edit = Edit(runner, request, noise)
    picture: Tensor | Image.Image
    if request.init_image and request.strength == 0 and overrides.decode:
        picture = edit.unchanged_photo()
    else:
        latent = sample(runner, request, edit, observer, overrides)
        if not overrides.decode and not request.hires:
            return latent
        picture = edit.paste(runner.autoencoder.decode(latent))
    if not request.hires:
        return picture
    larger = request.hires_pass(InputImage(None, pixels=resized(to_pil(picture), request.final_size)))
    noise = draw_start_noise(runner, larger, generator)
    return generate(runner, larger, observer, replace(overrides, noise=noise, generator=generator))


def sample(runner: ModelRunner, request: Resolved, edit: Edit, observer: Observer, overrides: Overrides) -> Tensor:
    """Returns the finished latent, [channels, height, width]."""
    sigmas = get_schedule(request.steps, request.shift, request.sigmas, request.strength if request.init_image else 1)
    latent = edit.start_latent(sigmas[0])
    captions = [runner.prompts.caption(request.prompt, overrides.prompt_embeds)]
    if request.guidance:
        captions.append(runner.prompts.caption(request.negative_prompt, overrides.negative_prompt_embeds))
    sampling = Sampling(runner, request, edit, observer, captions, edit.control())
    small = progressive.count_small_steps(sigmas, *latent.shape[1:]) if request.progressive else 0
    with edit.preparing_the_end(), observer.sampling(runner.device, len(sigmas) - 1):
        if small:
            half_size = sampling.run(progressive.shrink_noise(latent, PATCH), sigmas[: small + 1], 0)
            latent, sigmas[small] = progressive.grow(half_size, sigmas[small], latent)
        latent = sampling.run(latent, sigmas[small:], small)
    return runner.finite(latent, "diffusion transformer")


@dataclass(frozen=True)
class Sampling:
    runner: ModelRunner
    request: Resolved
    edit: Edit
    observer: Observer
    captions: list[Tensor]
    control: Control | None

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
            return x if changed is None else patchify(changed)

        return to_latent(
            SAMPLERS[self.request.sampler](self._denoise(grid, sigmas), patchify(latent), sigmas, after_step)
        )

    def _denoise(self, grid: tuple[int, int], sigmas: list[float]) -> Denoise:
        request = self.request
        denoise, *negative = map(Denoiser(self.runner, grid, sigmas, self.control).for_caption, self.captions)
        if negative:
            denoise = guided(denoise, negative[0], request.guidance, request.cfg_truncation, request.cfg_normalization)
        return cached(denoise, sigmas) if request.cache else denoise
