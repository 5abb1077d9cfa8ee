"""What a request's pictures do to sampling: image to image, inpainting and ControlNet."""

import contextlib
import functools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.engine.denoiser import Control
from zimage.engine.pixels import to_pil, to_tensor
from zimage.engine.runner import ModelRunner
from zimage.model.positions import patchify
from zimage.pictures.fitting import Box, fitted, resized
from zimage.pictures.masks import covering
from zimage.request.inputs import InputImage
from zimage.request.request import Resolved
from zimage.sampling.noise import add_noise, draw_noise

FEATHER = 8


class StartNoise(NamedTuple):
    latent: Tensor
    posterior: Tensor | None = None
    """The noise at which the photo's latent is sampled. With none, sampling starts from `latent` as it is."""


def starts_from_photo(request: Resolved, checkpoint: Checkpoint) -> bool:
    return bool(request.init_image) and not (control_inpaints(request, checkpoint) and request.strength == 1)


def control_inpaints(request: Resolved, checkpoint: Checkpoint) -> bool:
    control = checkpoint.control
    return bool(request.mask and request.control_image and control and control.config.refining != "plain")


def draw_start_noise(runner: ModelRunner, request: Resolved, generator: torch.Generator | None) -> StartNoise:
    """As in diffusers, the photo's random numbers come first."""
    draw = functools.partial(draw_noise, runner.checkpoint.latent_shape(*request.size), generator, runner.device)
    posterior = draw() if starts_from_photo(request, runner.checkpoint) else None
    return StartNoise(draw(), posterior)


class Edit:
    """For a request with no picture, each method leaves things as they are."""

    def __init__(self, runner: ModelRunner, request: Resolved, noise: StartNoise) -> None:
        self.runner, self.request, self.noise = runner, request, noise
        self.control_inpaints = control_inpaints(request, runner.checkpoint)

    def start_latent(self, sigma: float) -> Tensor:
        return self.noise.latent if self._clean is None else add_noise(self._clean, self.noise.latent, sigma)

    def restore_unmasked(self, patches: Tensor, sigma: float) -> Tensor:
        """Puts the photo back outside the mask, at this noise level."""
        if self._inpainting is None:
            return patches
        clean, noise, repainted = self._inpainting
        return torch.lerp(add_noise(clean, noise, sigma), patches, repainted)

    def control(self) -> Control | None:
        request, part, encode = self.request, self.runner.checkpoint.control, self.runner.autoencoder.encode
        if not (request.control_image and part and request.control_strength):
            return None
        channels = [encode(to_tensor(self._fitted(request.control_image)))]
        if request.init_image and self.control_inpaints:
            hidden = to_tensor(self._fitted(request.init_image)).masked_fill(self._mask[..., None] > 0, 0.5)
            channels += 1 - self._latent_mask[None], encode(hidden)
        latent = torch.cat(channels)
        return Control(F.pad(latent, (0, 0, 0, 0, 0, part.config.channels - len(latent))), request.control_strength)

    def unchanged_photo(self) -> Image.Image:
        photo = self.request.init_image
        assert photo
        return photo.image.copy() if self.request.mask else self._fitted(photo)

    def paste(self, drawn: Tensor) -> Tensor | Image.Image:
        """Returns the whole photo with `drawn` inside the mask. It fades out over 2 * FEATHER pixels beyond it."""
        if not (self.request.init_image and self.request.mask):
            return drawn
        photo = self.request.init_image.image
        if self.request.size == photo.size:
            return torch.lerp(to_tensor(photo).to(drawn.device), drawn, self._weight.to(drawn.device)[..., None])
        # A photo may have 50 megapixels, so at its own size the work is done in bytes.
        pasted, box, alpha = self._canvas
        pasted.paste(resized(to_pil(drawn), photo.size, box=box), box, alpha)
        return pasted

    @contextlib.contextmanager
    def preparing_the_end(self) -> Iterator[None]:
        """While the device is busy with the steps, a thread readies all that does not depend on them."""

        def prepare() -> None:
            if self.request.init_image and self.request.mask:
                _ = self._weight if self.request.size == self.request.init_image.image.size else self._canvas
            for image in self.request.images.values():
                _ = image.sha256

        with ThreadPoolExecutor(1) as helper:
            if self.request.images:
                helper.submit(prepare)
            yield

    @functools.cached_property
    def _weight(self) -> Tensor:
        return _feathered(self._mask)

    @functools.cached_property
    def _canvas(self) -> tuple[Image.Image, Box, Image.Image]:
        """A copy of the photo, the part of it that changes, and how much each pixel there does."""
        assert self.request.init_image
        photo, alpha = self.request.init_image.image, to_pil(self._weight)
        box = _changed_box(alpha, photo.size)
        return photo.copy(), box, resized(alpha, photo.size, Image.Resampling.BILINEAR, box)

    def _fitted(self, picture: InputImage) -> Image.Image:
        # A masked edit goes back into the whole photo, so nothing may be cropped.
        return fitted(picture.image, self.request.size, stretch=bool(self.request.mask))

    @functools.cached_property
    def _clean(self) -> Tensor | None:
        if not self.request.init_image or self.noise.posterior is None:
            return None
        return self.runner.autoencoder.encode(to_tensor(self._fitted(self.request.init_image)), self.noise.posterior)

    @functools.cached_property
    def _mask(self) -> Tensor:
        assert self.request.mask
        mask = self.request.mask
        small = self._fitted(mask) if self.request.mask_fit == "nearest" else covering(mask.image, self.request.size)
        return (to_tensor(small) >= 0.5).float()

    @functools.cached_property
    def _latent_mask(self) -> Tensor:
        zoom = self.runner.autoencoder.zoom
        mask = self._mask.to(self.runner.device)
        return mask[::zoom, ::zoom] if self.request.mask_fit == "nearest" else F.max_pool2d(mask[None], zoom)[0]

    @functools.cached_property
    def _inpainting(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The patches of the photo, the noise and the mask."""
        if not self.request.mask or self._clean is None or self.control_inpaints:
            return None
        return patchify(self._clean), patchify(self.noise.latent), patchify(self._latent_mask.expand_as(self._clean))


def _changed_box(alpha: Image.Image, size: tuple[int, int]) -> Box:
    """Returns a box around all that is not black in `alpha`, once that has this size."""
    box = alpha.getbbox() or (0, 0, 1, 1)
    scales = [new / old for new, old in zip(size, alpha.size, strict=True)]
    left, top = (max(0, math.floor((edge - 1) * scale) - 1) for edge, scale in zip(box[:2], scales, strict=True))
    right, bottom = (min(side, math.ceil((box[2 + i] + 1) * scales[i]) + 1) for i, side in enumerate(size))
    return left, top, right, bottom


def _feathered(mask: Tensor) -> Tensor:
    weight = mask[None]
    side = 2 * FEATHER + 1
    windows = ((side, 1), (FEATHER, 0)), ((1, side), (0, FEATHER))
    for window, padding in windows:
        weight = F.max_pool2d(weight, window, 1, padding)
    for window, padding in windows:
        weight = F.avg_pool2d(weight, window, 1, padding, count_include_pad=False)
    return weight[0]
