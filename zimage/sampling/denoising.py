"""What a sampler knows of a model.

Z-Image is a rectified flow: a latent at the noise level sigma is `sigma * noise + (1 - sigma) * clean`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Prediction(NamedTuple):
    x: Tensor
    sigma: float
    direction: Tensor
    """The model's estimate of `clean - noise`."""

    def at(self, sigma: float) -> Tensor:
        """Returns the latent at another noise level on the predicted line, which is Euler's step."""
        return torch.add(self.x, self.direction, alpha=self.sigma - sigma)

    @property
    def denoised(self) -> Tensor:
        """The estimate of the finished latent."""
        return self.at(0)


Denoise = Callable[[Tensor, float], Prediction]


def model_times(sigmas: list[float]) -> Tensor:
    """Returns 1 - sigma, rounded as the reference rounds it."""
    return (1000 - 1000 * torch.tensor(sigmas, dtype=torch.float32, device="cpu")) / 1000
