"""Samplers. Each takes a latent at the first sigma to the last, and may call `denoise` wherever it likes."""

import itertools
from collections.abc import Callable

from torch import Tensor

from zimage.sampling.denoising import Denoise, Prediction

# It gets a step's index, the latent after it and its prediction, and returns the latent to go on from.
AfterStep = Callable[[int, Tensor, Prediction], Tensor]


def euler(denoise: Denoise, x: Tensor, sigmas: list[float], after_step: AfterStep) -> Tensor:
    for index, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas)):
        prediction = denoise(x, sigma)
        x = after_step(index, prediction.at(next_sigma), prediction)
    return x
