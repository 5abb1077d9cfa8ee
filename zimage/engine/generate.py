"""One picture: encode the text, sample a latent, and decode it."""

from dataclasses import replace

from PIL import Image
from torch import Tensor

from zimage.engine.editing import Edit, draw_start_noise
from zimage.engine.observers import Observer
from zimage.engine.pixels import middle_of, to_pil
from zimage.engine.reframing import reframed
from zimage.engine.runner import ModelRunner
from zimage.engine.sample import Overrides, sample
from zimage.pictures.fitting import resized
from zimage.request.inputs import InputImage
from zimage.request.request import Resolved
from zimage.sampling.noise import seeded, varied

Picture = Tensor | Image.Image


def generate(runner: ModelRunner, request: Resolved, observer: Observer, overrides: Overrides) -> Picture:
    """Returns the picture, or its latent if that is not to be decoded."""
    if request.outpaint or request.only_masked:
        inner, finish = reframed(request)
        picture = generate(runner, inner, observer, overrides)
        return finish(to_pil(picture)) if overrides.decode else picture
    generator = overrides.generator if overrides.noise else seeded(request.seed)
    noise = overrides.noise or draw_start_noise(runner, request, generator)
    if request.variation:
        noise = noise._replace(latent=varied(noise.latent, request.variation, request.seed, request.variation_seed))
    edit = Edit(runner, request, noise)
    if request.init_image and request.strength == 0 and (overrides.decode or request.hires):
        picture = edit.unchanged_photo()
    else:
        latent = sample(runner, request, edit, observer, replace(overrides, generator=generator))
        if not overrides.decode and not request.hires:
            return latent
        picture = edit.paste(runner.autoencoder.decode(latent))
    if not request.mask:
        picture = middle_of(picture, (request.width, request.height))
    if not request.hires:
        return picture
    larger = request.hires_pass(InputImage(None, pixels=resized(to_pil(picture), request.final_size)))
    noise = draw_start_noise(runner, larger, generator)
    return generate(runner, larger, observer, replace(overrides, noise=noise, generator=generator))
