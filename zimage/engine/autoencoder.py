"""The VAE, run in whatever memory there is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage import devices, ops
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.engine.networks import Networks, load_alone
from zimage.engine.pixels import require_finite
from zimage.errors import NotEnoughMemoryError, NotFiniteError, is_out_of_memory
from zimage.loading.planning import decoding_bytes
from zimage.model.precision import Precision
from zimage.model.vae import Decoder, Encoder

PREVIEW_SIDE = 32
# The colour map is fitted to a shrunk latent. This ridge keeps it from exaggerating the detail of the full one.
PREVIEW_RIDGE = 1e-2
Run = Callable[[Any, float | None], Tensor]


class Autoencoder:
    def __init__(self, checkpoint: Checkpoint, networks: Networks) -> None:
        self.checkpoint, self.networks = checkpoint, networks
        self.zoom = checkpoint.vae.config.zoom
        self.precision = networks.precision
        self.loaded: dict[str, Any] = {"decoder": networks.vae}

    def encode(self, picture: Tensor, noise: Callable[[], Tensor | None] = lambda: None) -> Tensor:
        """Returns the latent of a picture, [height, width, 3] from 0 to 1. With `noise`, its posterior is sampled.

        `noise` is called once the encoder has been queued, so the device works while the host draws the numbers.
        """

        def run(encoder: Encoder, spare_bytes: float | None) -> Tensor:
            latent = encoder.latent(encoder.moments(picture, spare_bytes), noise()).to(self.networks.device)
            return require_finite(latent, "VAE's encoder", self.precision.weights)

        return self._within_range(run, "encoder", self.checkpoint.vae_encoder, picture[..., 0].numel())

    def decode(self, latent: Tensor) -> Tensor:
        """Returns the picture, [height, width, 3] in FP32 from 0 to 1."""

        def run(decoder: Decoder, spare_bytes: float | None) -> Tensor:
            picture = decoder(latent.to(decoder.conv_in.weight.device), spare_bytes).float()
            return ops.scale(require_finite(picture, "VAE", self.precision.weights), 0.5, 0.5).clamp_(0, 1)

        try:
            return self._within_range(run, "decoder", self.checkpoint.vae, latent[0].numel() * self.zoom**2)
        except MemoryError:
            failure = NotEnoughMemoryError(
                f"{self.networks.device} ran out of memory while decoding; try a smaller size. In Python, free some "
                "memory and give this error's `latents` to `pipe.decode`"
            )
            failure.latents = latent.cpu()[None]
            raise failure from None

    def preview(self, latent: Tensor) -> Tensor:
        """Returns a pixel for each of the latent's, through a linear map that is fitted to a shrunk copy's picture."""
        latent = latent.float().cpu()
        shrunk = F.adaptive_avg_pool2d(latent, (min(latent.shape[1], PREVIEW_SIDE), min(latent.shape[2], PREVIEW_SIDE)))
        picture = self.decode(shrunk.to(self.networks.device)).cpu().permute(2, 0, 1)
        x, y = shrunk.flatten(1).T, F.avg_pool2d(picture, self.zoom).flatten(1).T
        centred = x - x.mean(0)
        ridge = PREVIEW_RIDGE * len(x) * torch.eye(x.shape[1], device="cpu")
        colours = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ y)
        return ((latent.permute(1, 2, 0) - x.mean(0)) @ colours + y.mean(0)).clamp_(0, 1)

    def _within_range(self, run: Run, half: str, part: Part, pixels: int) -> Tensor:
        """A picture that passes FP16's range is done again in FP32. Later ones are not, so each can be repeated."""
        device = self.networks.device
        if half not in self.loaded:
            self.loaded[half] = load_alone(part, device, self.precision)
        try:
            return self._first_that_fits(run, self.loaded[half], part, pixels, self.precision)
        except NotFiniteError:
            if not self.precision.fused_fp16:
                raise
        wide = replace(self.precision, fused_fp16=False)
        return self._first_that_fits(run, load_alone(part, device, wide), part, pixels, wide)

    def _first_that_fits(self, run: Run, network: Any, part: Part, pixels: int, precision: Precision) -> Tensor:
        """Runs the encoder or the decoder on the whole picture, or else in strips, in thinner strips or on the CPU."""
        spare = self.networks.plan.spare_bytes
        attempts = [lambda: run(network, spare), lambda: run(network, spare / 8)]
        if self.networks.make_room(decoding_bytes(self.checkpoint, pixels, precision)):
            attempts.insert(0, lambda: run(network, None))
        if self.networks.device.type != "cpu":
            attempts.append(lambda: run(load_alone(part, torch.device("cpu"), Precision(torch.float32)), devices.GIB))
        for attempt in attempts:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
        raise MemoryError
