"""Samplers. Each is a rule for one step, and `run_sampler` takes a latent from the first sigma to the last."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from zimage.sampling.denoising import Denoise, Prediction

# It gets a step's index, the latent after it and its prediction, and returns the latent to go on from.
AfterStep = Callable[[int, Tensor, Prediction], Tensor]
Noise = Callable[[], Tensor]
# It gets a prediction, any one before it, the next sigma, which is above 0, and fresh noise. It returns the latent.
StepRule = Callable[[Prediction, Prediction | None, float, Noise], Tensor]


class Sampler(NamedTuple):
    step: StepRule
    adds_noise: bool = False
    starts_below_one: bool = False
    """Whether its formula has no value at a sigma of 1."""
    first_steps_as_euler: int = 0
    """A multistep sampler has no earlier prediction at first, and takes so many of Euler's steps."""


def run_sampler(
    sampler: Sampler, denoise: Denoise, x: Tensor, sigmas: list[float], after_step: AfterStep, noise: Noise
) -> Tensor:
    previous = None
    for index, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas)):
        prediction = denoise(x, sigma)
        x = sampler.step(prediction, previous, next_sigma, noise) if next_sigma else prediction.denoised
        x = after_step(index, x, prediction)
        previous = prediction
    return x


def euler(now: Prediction, previous: Prediction | None, sigma: float, noise: Noise) -> Tensor:
    return now.at(sigma)


def res_multistep(now: Prediction, previous: Prediction | None, sigma: float, noise: Noise) -> Tensor:
    """Corrects Euler's step by how the estimate of the finished latent has changed since the step before."""
    if not previous:
        return now.at(sigma)
    h, previous_h = math.log(now.sigma / sigma), math.log(previous.sigma / now.sigma)
    weight = (1 - (1 - sigma / now.sigma) / h) * h / previous_h
    return now.at(sigma) + weight * (now.denoised - previous.denoised)


def dpmpp_2m(now: Prediction, previous: Prediction | None, sigma: float, noise: Noise) -> Tensor:
    """Makes the same correction, by the midpoint rule."""
    if not previous:
        return now.at(sigma)
    h, previous_h = math.log(now.sigma / sigma), math.log(previous.sigma / now.sigma)
    weight = (1 - sigma / now.sigma) * h / previous_h / 2
    return now.at(sigma) + weight * (now.denoised - previous.denoised)


def euler_ancestral(now: Prediction, previous: Prediction | None, sigma: float, noise: Noise) -> Tensor:
    """Steps further than asked, and comes back with fresh noise."""
    further = sigma**2 / now.sigma
    kept = (1 - sigma) / (1 - further)
    return kept * now.at(further) + math.sqrt(max(0, sigma**2 - (kept * further) ** 2)) * noise()


def dpmpp_2m_sde(now: Prediction, previous: Prediction | None, sigma: float, noise: Noise) -> Tensor:
    """DPM++ 2M, with a part of the noise renewed at each step."""
    h = _log_signal_to_noise(sigma) - _log_signal_to_noise(now.sigma)
    renewed = -math.expm1(-2 * h)
    estimate = now.denoised
    if previous:
        previous_h = _log_signal_to_noise(now.sigma) - _log_signal_to_noise(previous.sigma)
        estimate = estimate + h / previous_h / 2 * (estimate - previous.denoised)
    kept = sigma / now.sigma * math.exp(-h)
    return kept * now.x + (1 - sigma) * renewed * estimate + sigma * math.sqrt(renewed) * noise()


def _log_signal_to_noise(sigma: float) -> float:
    return math.log((1 - sigma) / sigma)


SAMPLERS = {
    "euler": Sampler(euler),
    "res_multistep": Sampler(res_multistep, first_steps_as_euler=1),
    "dpmpp_2m": Sampler(dpmpp_2m, first_steps_as_euler=1),
    "euler_ancestral": Sampler(euler_ancestral, adds_noise=True),
    "dpmpp_2m_sde": Sampler(dpmpp_2m_sde, adds_noise=True, starts_below_one=True),
}
