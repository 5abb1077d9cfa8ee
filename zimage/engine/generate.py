"""One picture, from its start (noise, or a noised photo) to its pixels."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.engine import editing
from zimage.engine.observers import StepBar
from zimage.engine.placement import Residence
from zimage.engine.runner import AfterStep, Control
from zimage.errors import InputError
from zimage.pictures.reading import LANCZOS, Photo, Photos, working_size
from zimage.request.request import CONTROL_STRENGTH, HIRES_STRENGTH, MASKED_STRENGTH, SIZE_MULTIPLE, STRENGTH, Request
from zimage.sampling import schedules as sampling

Text = list[int] | Tensor
# Of the step's index, the noise level before it, the latent after it, and the estimate of the finished latent.
Watcher = Callable[[int, float, Tensor, Tensor], Tensor]


def settled(request: Request, photos: Photos, checkpoint: Checkpoint) -> Request:
    """With every default filled in. What this model cannot draw is refused."""
    if request.strength is not None and not photos.init_image:
        raise InputError("strength is used only with a picture to start from; give --init-image, or leave it out")
    if photos.control_image and not checkpoint.control:
        raise InputError("a control image needs a ControlNet; give --control-net, or `controlnet` in Python")
    if request.control_strength is not None and not photos.control_image:
        raise InputError("a control strength is used only with a control image; give one, or leave it out")
    if request.hires and photos.mask:
        raise InputError("a masked edit keeps the photo's size, so it cannot take hires; leave one of them out")

    def either(value: Any, default: Any, applies: object = True) -> Any:
        return default if value is None and applies else value

    side, shaped_by = checkpoint.default_size, photos.init_image or photos.control_image
    size = request.width or side, request.height or side
    size = working_size(shaped_by.image.size, request.width, request.height, side**2) if shaped_by else size
    request = replace(
        request,
        width=size[0],
        height=size[1],
        steps=len(request.sigmas) if request.sigmas else either(request.steps, checkpoint.recipe.steps),
        guidance=either(request.guidance, checkpoint.recipe.guidance),
        shift=either(request.shift, checkpoint.recipe.shift),
        strength=either(request.strength, MASKED_STRENGTH if photos.mask else STRENGTH, photos.init_image),
        control_strength=either(request.control_strength, CONTROL_STRENGTH, photos.control_image),
        hires_strength=either(request.hires_strength, HIRES_STRENGTH, request.hires),
    )
    for each in (request, second_pass(request)):
        checkpoint.latent_shape(*size_of(each))
    if shaped_by or request.hires:
        _ = checkpoint.vae_encoder  # A VAE that lacks one is refused now.
    return request


def size_of(request: Request) -> tuple[int, int]:
    assert request.width and request.height
    return request.width, request.height


def second_pass(request: Request) -> Request:
    """Of `hires`; with none, the request itself."""
    if not request.hires:
        return request
    width, height = (round(side * request.hires / SIZE_MULTIPLE) * SIZE_MULTIPLE for side in size_of(request))
    return replace(
        request, width=width, height=height, strength=request.hires_strength, hires=None, hires_strength=None
    )


def samples_its_photo(request: Request, photos: Photos, checkpoint: Checkpoint) -> bool:
    """Whether a draw for the VAE's posterior comes before that of the noise."""
    return bool(photos.init_image) and not (_control_inpaints(photos, checkpoint) and request.strength == 1)


def _control_inpaints(photos: Photos, checkpoint: Checkpoint) -> bool:
    control = checkpoint.control
    return bool(photos.mask and photos.control_image and control and control.config.refining != "plain")


@dataclass(frozen=True)
class Painter:
    """For a settled request, on a loaded model."""

    residence: Residence
    request: Request
    photos: Photos
    positive: Text
    negative: Text | None
    on_step: Callable[[], None] | dict[str, Any]
    """Called before the first step and after each; or the options of a progress bar."""
    watcher: Watcher | None = None

    def paint(
        self, noise: Tensor, posterior: Tensor | None, generator: torch.Generator | None, decode: bool = True
    ) -> Tensor | Image.Image:
        """The picture or the latent. With no `posterior`, `noise` is the start as it is."""
        request, photo, mask = self.request, self.photos.init_image, self.photos.mask
        if decode and photo and request.strength == 0:
            picture = photo.image if mask else self._sized(photo)
        else:
            latent = self._sample(noise, posterior)
            if not decode and not request.hires:
                return latent
            drawn = self.residence.decode(latent)
            picture = editing.pasted(drawn, photo.image, self._mask) if photo and mask else drawn  # type: ignore[assignment]
        if not request.hires:
            return picture
        larger = second_pass(request)
        first = Photo(editing.to_pil(picture).resize(size_of(larger), LANCZOS), "", "")
        shape = self.residence.checkpoint.latent_shape(*size_of(larger))
        posterior, noise = (sampling.draw_noise(1, shape, generator, noise.device)[0] for _ in range(2))
        painter = replace(self, request=larger, photos=replace(self.photos, init_image=first))
        return painter.paint(noise, posterior, generator, decode)

    def _sample(self, noise: Tensor, posterior: Tensor | None) -> Tensor:
        request, engine, photo = self.request, self.residence.engine, self.photos.init_image
        assert engine and request.steps and request.shift
        sigmas = sampling.schedule(request.steps, request.shift, request.sigmas)[-1 - request.steps_that_run :]
        start, clean = noise, None
        if photo and posterior is not None:
            clean = self.residence.encode(editing.to_tensor(self._sized(photo)), posterior)
            start = sampling.noised(clean, noise, sigmas[0].item())
        guidance = None
        if request.guidance and self.negative is not None:
            limits = request.cfg_truncation, request.cfg_normalization
            guidance = sampling.Guidance(engine.caption(self.negative), request.guidance, *limits)
        caption, control, on_step = engine.caption(self.positive), self._control(), self.on_step
        bar = contextlib.nullcontext(on_step) if callable(on_step) else StepBar(engine.device, len(sigmas) - 1, on_step)
        with bar as step:
            return engine.sample(
                start, sigmas, caption, guidance, step, control, self._after_step(sigmas, clean, noise)
            )

    def _after_step(self, sigmas: Tensor, clean: Tensor | None, noise: Tensor) -> AfterStep | None:
        checkpoint, levels = self.residence.checkpoint, sigmas.tolist()
        blends = self.photos.mask and clean is not None and not _control_inpaints(self.photos, checkpoint)
        repainted = self._latent_mask().to(noise.device) if blends else None

        def after_step(index: int, latent: Tensor, finished: Tensor) -> Tensor:
            if repainted is not None and clean is not None:
                latent = torch.lerp(sampling.noised(clean, noise, levels[index + 1]), latent, repainted)
                finished = torch.lerp(clean, finished, repainted)
            return self.watcher(index, levels[index], latent, finished) if self.watcher else latent

        return after_step if blends or self.watcher else None

    def _control(self) -> Control | None:
        photos, checkpoint, encode = self.photos, self.residence.checkpoint, self.residence.encode
        if not (photos.control_image and checkpoint.control and self.request.control_strength):
            return None
        parts = [encode(editing.to_tensor(self._sized(photos.control_image)))]
        if photos.init_image and _control_inpaints(photos, checkpoint):
            hidden = editing.to_tensor(self._sized(photos.init_image)).masked_fill(self._mask[..., None] > 0, 0.5)
            parts += (1 - self._latent_mask()[None]).to(parts[0].device), encode(hidden)
        unused = checkpoint.control.config.channels - sum(map(len, parts))
        return Control(
            torch.cat([*parts, parts[0].new_zeros(unused, *parts[0].shape[1:])]), self.request.control_strength
        )

    def _sized(self, photo: Photo) -> Image.Image:
        return self.photos.sized(photo, *size_of(self.request))

    @functools.cached_property
    def _mask(self) -> Tensor:
        assert self.photos.mask
        return editing.binary_mask(self._sized(self.photos.mask))

    def _latent_mask(self) -> Tensor:
        zoom = self.residence.checkpoint.vae.config.zoom
        return self._mask[::zoom, ::zoom]
