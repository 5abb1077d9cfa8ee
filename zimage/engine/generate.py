"""One picture: encode the text, sample a latent, and decode it."""

import functools
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor

from zimage.engine.denoiser import Denoiser
from zimage.engine.editing import Edit, StartNoise, draw_start_noise
from zimage.engine.observers import Observer, Step
from zimage.engine.pixels import to_pil
from zimage.engine.runner import ModelRunner
from zimage.model.positions import PATCH, patchify, unpatchify
from zimage.pictures.fitting import LANCZOS
from zimage.request.inputs import InputImage
from zimage.request.request import Resolved
from zimage.sampling.denoising import Prediction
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
    larger = request.hires_pass(InputImage("", pixels=to_pil(picture).resize(request.final_size, LANCZOS)))
    noise = draw_start_noise(runner, larger, generator)
    return generate(runner, larger, observer, replace(overrides, noise=noise, generator=generator))


def sample(runner: ModelRunner, request: Resolved, edit: Edit, observer: Observer, overrides: Overrides) -> Tensor:
    """Returns the finished latent, [channels, height, width]. The sampler works on its patches."""
    sigmas = get_schedule(request.steps, request.shift, request.sigmas)[-1 - request.steps_that_run :]
    start = edit.start_latent(sigmas[0])
    grid = start.shape[1] // PATCH, start.shape[2] // PATCH
    to_latent = functools.partial(unpatchify, rows=grid[0], columns=grid[1])

    denoiser = Denoiser(runner, grid, sigmas, edit.control())
    denoise = denoiser.for_caption(runner.prompts.caption(request.prompt, overrides.prompt_embeds))
    if request.guidance:
        negative = denoiser.for_caption(
            runner.prompts.caption(request.negative_prompt, overrides.negative_prompt_embeds)
        )
        denoise = guided(denoise, negative, request.guidance, request.cfg_truncation, request.cfg_normalization)

    def after_step(index: int, x: Tensor, prediction: Prediction) -> Tensor:
        x = edit.restore_unmasked(x, sigmas[index + 1])
        step = Step(
            index,
            sigmas[index],
            latent=lambda: to_latent(x),
            denoised=lambda: to_latent(edit.restore_unmasked(prediction.denoised, 0)),
        )
        changed = observer.step(step)
        return x if changed is None else patchify(changed)

    with observer.sampling(runner.device, len(sigmas) - 1):
        patches = SAMPLERS[request.sampler](denoise, patchify(start), sigmas, after_step)
    return runner.finite(to_latent(patches), "diffusion transformer")
