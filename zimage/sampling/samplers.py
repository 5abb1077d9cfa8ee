"""Samplers. Each takes a latent at the first sigma to the last, and may call `denoise` wherever it likes."""

import itertools
import math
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


def res_multistep(denoise: Denoise, x: Tensor, sigmas: list[float], after_step: AfterStep) -> Tensor:
    """Corrects Euler's step by how the estimate of the finished latent has changed since the step before."""
    previous: Prediction | None = None
    for index, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas)):
        prediction = denoise(x, sigma)
        x = prediction.at(next_sigma)
        if previous and next_sigma:
            h, previous_h = math.log(sigma / next_sigma), math.log(previous.sigma / sigma)
            weight = (1 - (1 - next_sigma / sigma) / h) * h / previous_h
            x = x + weight * (prediction.denoised - previous.denoised)
        x = after_step(index, x, prediction)
        previous = prediction
    return x


SAMPLERS = {"euler": euler, "res_multistep": res_multistep}
