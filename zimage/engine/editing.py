"""What a photo, a mask and a control image do to one pass: image to image, inpainting and ControlNet."""

import functools
import math
from concurrent.futures import Executor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from zimage.engine.frames import Inputs
from zimage.engine.pixels import Picture, from_bytes, middle_of, size_of, to_bytes, to_pil, to_tensor
from zimage.engine.resizing import BYTES_PER_PIXEL, lanczos
from zimage.engine.runner import ModelRunner
from zimage.model.positions import patchify
from zimage.pictures.fitting import Box, fitted, has_shape, resized
from zimage.pictures.masks import covering, filled
from zimage.request.resolved import Pass
from zimage.sampling.noise import add_noise, draw_noise, varied


class StartNoise(NamedTuple):
    latent: Tensor
    posterior: Tensor | None = None
    """The noise at which the photo's latent is sampled. With none, only a pass that takes the mean reads the photo."""


class Edit:
    """For a pass with no pictures, each method leaves things as they are."""

    def __init__(
        self,
        runner: ModelRunner,
        this: Pass,
        inputs: Inputs,
        earlier: Picture | None,
        noise: StartNoise | torch.Generator | None,
        seed: int,
        background: Executor,
    ) -> None:
        """`earlier` is the picture of the pass before this one, which takes the photo's place.

        `noise` is the start's, or the generator to draw that from.
        """
        self.runner, self.this, self.background = runner, this, background
        self.photo, self.mask, self.control_image = inputs
        self.earlier, self.noise_source, self.seed = earlier, noise, seed

    def begin(self) -> None:
        """Encodes any picture, and draws the noise meanwhile. A pass with no steps uses up its random numbers too."""
        if self.this.steps:
            _ = self._clean
        _ = self._start_noise

    @functools.cached_property
    def noise(self) -> Tensor:
        latent, variation = self._start_noise.latent, self.this.variation
        return varied(latent, variation.amount, self.seed, variation.seed) if variation else latent

    def start_latent(self) -> Tensor:
        if self._clean is None:
            return self.this.noise_scale * self.noise
        return add_noise(self._clean, self.noise, self.this.sigmas[0])

    def restore_unmasked(self, patches: Tensor, sigma: float) -> Tensor:
        """Puts the photo back outside the mask, at this noise level."""
        if self._inpainting is None:
            return patches
        clean, noise, repainted = self._inpainting
        return torch.lerp(add_noise(clean, noise, sigma), patches, repainted)

    def control_latent(self) -> Tensor | None:
        """Returns what the ControlNet reads: the control image, the mask, and the photo outside the mask."""
        checkpoint, encode = self.runner.checkpoint, self.runner.autoencoder.encode
        if not (self.this.control_strength and checkpoint.control):
            return None
        if self.control_image:
            channels = [encode(self._as_tensor(self.control_image))]
        else:
            channels = [torch.zeros_like(self.noise)]
        if self.photo and self.this.control_inpaints:
            outside = to_tensor(self._fitted(self.photo)).masked_fill(self._mask[..., None] > 0, 0.5)
            channels += [1 - self._latent_mask[None], encode(outside)]
        latent = torch.cat(channels)
        # The channels that are not given are zero.
        return F.pad(latent, (0, 0, 0, 0, 0, checkpoint.control.config.channels - len(latent)))

    def unchanged_photo(self) -> Picture:
        if self.earlier is not None:
            return middle_of(self._resized(self.earlier), self.this.crop)
        assert self.photo
        return self.photo.copy() if self.mask else middle_of(self._fitted(self.photo), self.this.crop)

    def prepare_paste(self) -> None:
        """Has another thread make what `finish` needs, while the device is busy with the steps."""
        if self.photo and self.mask:
            is_same_size = self.this.size == self.photo.size
            self.background.submit(lambda: self._paste_weight if is_same_size else self._canvas)

    def finish(self, drawn: Tensor) -> Picture:
        """Crops the picture, or pastes it into the photo. It fades out beyond the mask."""
        if not (self.photo and self.mask):
            return middle_of(drawn, self.this.crop)
        if self.this.size == self.photo.size:
            weight = self._paste_weight.to(drawn.device)[..., None]
            return torch.lerp(to_tensor(self.photo, drawn.device), drawn, weight)
        # A photo may have 50 megapixels, so at its own size the work is done in bytes.
        pasted, box, alpha = self._canvas
        pasted.paste(self._at_photos_size(drawn, box), box, alpha)
        return pasted

    def _at_photos_size(self, drawn: Tensor, box: Box) -> Image.Image:
        assert self.photo
        if not self._may_resize_on_gpu(drawn, self.photo.size):
            return resized(to_pil(drawn), self.photo.size, box=box)
        left, top, right, bottom = box
        pixels = lanczos(to_bytes(drawn, self.runner.device), self.photo.size)
        return Image.fromarray(pixels[top:bottom, left:right].cpu().numpy())

    @functools.cached_property
    def _paste_weight(self) -> Tensor:
        return _feathered(self._mask, self.this.mask_blur)

    @functools.cached_property
    def _canvas(self) -> tuple[Image.Image, Box, Image.Image]:
        """A copy of the photo, the part of it that changes, and how much each pixel there does."""
        assert self.photo
        assert self.mask
        if not self.this.mask_blur:
            # The working size would coarsen the mask's edge, so it is taken at the photo's own.
            marked = covering(self.mask, self.photo.size).point(lambda value: 255 * (value >= 128))
            box = marked.getbbox() or (0, 0, 1, 1)
            return self.photo.copy(), box, marked.crop(box)
        alpha = to_pil(self._paste_weight)
        box = _changed_box(alpha, self.photo.size)
        return self.photo.copy(), box, resized(alpha, self.photo.size, Image.Resampling.BILINEAR, box)

    def _fitted(self, picture: Image.Image) -> Image.Image:
        return fitted(picture, self.this.size, self.this.stretches)

    def _as_tensor(self, photo: Image.Image) -> Tensor:
        """Returns `_fitted` from 0 to 1."""
        is_cropped = not (self.this.stretches or has_shape(photo, self.this.size))
        return to_tensor(self._resized(self._fitted(photo) if is_cropped else photo))

    def _resized(self, picture: Picture) -> Picture:
        if self._may_resize_on_gpu(picture, self.this.size):
            return from_bytes(lanczos(to_bytes(picture, self.runner.device), self.this.size))
        return resized(to_pil(picture), self.this.size)

    def _may_resize_on_gpu(self, picture: Picture, size: tuple[int, int]) -> bool:
        """The VAE then runs beside the result, so that may take only a small share of the memory."""
        pixels = math.prod(map(max, size_of(picture), size))
        return self.runner.device.type == "cuda" and BYTES_PER_PIXEL * pixels < self.runner.plan.spare_bytes / 4

    @functools.cached_property
    def _start_noise(self) -> StartNoise:
        """As in diffusers, the photo's random numbers come first."""
        if isinstance(self.noise_source, StartNoise):
            return self.noise_source
        shape = self.runner.checkpoint.latent_shape(*self.this.size)
        generator, device = self.noise_source, self.runner.device
        # A copy to the device waits for the encoder, so all the numbers are drawn before any is copied.
        draw = functools.partial(draw_noise, shape, generator, generator.device if generator else device)
        posterior = draw() if self.this.from_picture and not self.this.from_mean else None
        return StartNoise(draw().to(device), posterior)

    @functools.cached_property
    def _clean(self) -> Tensor | None:
        given = self.noise_source
        lacks_posterior = isinstance(given, StartNoise) and given.posterior is None
        if not self.this.from_mean and (lacks_posterior or not self.this.from_picture):
            return None
        if self.earlier is not None:
            picture = to_tensor(self._resized(self.earlier))
        elif self.photo is None:
            return None
        elif self.this.fills_mask:
            picture = to_tensor(filled(self._fitted(self.photo), to_pil(self._mask)))
        else:
            picture = self._as_tensor(self.photo)
        return self.runner.autoencoder.encode(picture, lambda: self._start_noise.posterior)

    @functools.cached_property
    def _mask(self) -> Tensor:
        assert self.mask
        small = self._fitted(self.mask) if self.this.mask_fit == "nearest" else covering(self.mask, self.this.size)
        return (to_tensor(small) >= 0.5).float()

    @functools.cached_property
    def _latent_mask(self) -> Tensor:
        zoom = self.runner.autoencoder.zoom
        mask = self._mask.to(self.runner.device)
        return mask[::zoom, ::zoom] if self.this.mask_fit == "nearest" else F.max_pool2d(mask[None], zoom)[0]

    @functools.cached_property
    def _inpainting(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The patches of the photo, the noise and the mask."""
        if self.mask is None or self._clean is None or self.this.control_inpaints:
            return None
        return patchify(self._clean), patchify(self.noise), patchify(self._latent_mask.expand_as(self._clean))


def _changed_box(alpha: Image.Image, size: tuple[int, int]) -> Box:
    """Returns a box around all that is not black in `alpha`, once that has this size."""
    left, top, right, bottom = alpha.getbbox() or (0, 0, 1, 1)
    across, down = size[0] / alpha.width, size[1] / alpha.height
    # Resizing spreads a pixel, so the box is one pixel wider at each size.
    return (
        max(0, math.floor((left - 1) * across) - 1),
        max(0, math.floor((top - 1) * down) - 1),
        min(size[0], math.ceil((right + 1) * across) + 1),
        min(size[1], math.ceil((bottom + 1) * down) + 1),
    )


def _feathered(mask: Tensor, width: int) -> Tensor:
    """Returns weights that are 1 on the mask, and fall to 0 over `width` pixels beyond it."""
    blur_radius = width // 2
    # The mask first grows by at least the blur's radius, so that the blur takes nothing from a marked pixel.
    growth = width - blur_radius
    weight = mask[None]
    for rows, columns in ((growth, 0), (0, growth)):
        weight = F.max_pool2d(weight, (2 * rows + 1, 2 * columns + 1), 1, (rows, columns))
    for rows, columns in ((blur_radius, 0), (0, blur_radius)):
        weight = F.avg_pool2d(weight, (2 * rows + 1, 2 * columns + 1), 1, (rows, columns), count_include_pad=False)
    return weight[0]
