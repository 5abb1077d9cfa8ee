"""Samplers. Each is a rule for one step, and `run_sampler` takes a latent from the first sigma to the last."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from zimage.request.kinds import MAX_STEPS
from zimage.sampling.denoising import Denoise, Prediction
from zimage.sampling.noise import add_noise

# It gets a step's index, the latent after it and its prediction, and returns the latent to go on from.
AfterStep = Callable[[int, Tensor, Prediction], Tensor]
Noise = Callable[[], Tensor]
# No rule looks further back than so many predictions.
MAX_EARLIER = 2
# ComfyUI sums ER-SDE's integrals at so many points. A finer sum would give another picture.
ER_SDE_POINTS = 200


class StepInputs(NamedTuple):
    now: Prediction
    earlier: tuple[Prediction, ...]
    """The predictions of the steps before, the newest first."""
    sigma: float
    """The noise level to reach, which is above 0."""
    noise: Noise
    denoise: Denoise
    """For a rule that asks the model again within its step."""


class Sampler(NamedTuple):
    step: Callable[[StepInputs], Tensor]
    adds_noise: bool = False
    starts_below_one: bool = False
    """Whether its formula has no value at a sigma of 1."""
    first_steps_as_euler: int = 0
    """So many of its steps are Euler's, as a multistep sampler's first is for want of an earlier prediction."""


def run_sampler(
    sampler: Sampler,
    denoise: Denoise,
    x: Tensor,
    sigmas: list[float],
    after_step: AfterStep,
    noise: Noise,
    restore: Callable[[Tensor, float], Tensor] = lambda x, sigma: x,
) -> Tensor:
    """`restore` puts back the part of a latent that is known, before the model sees it in the middle of a step."""

    def denoise_within_step(x: Tensor, sigma: float) -> Prediction:
        return denoise(restore(x, sigma), sigma)

    earlier: tuple[Prediction, ...] = ()
    for index, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas)):
        now = denoise(x, sigma)
        inputs = StepInputs(now, earlier, next_sigma, noise, denoise_within_step)
        x = after_step(index, sampler.step(inputs) if next_sigma else now.denoised, now)
        earlier = (now, *earlier)[:MAX_EARLIER]
    return x


def euler(step: StepInputs) -> Tensor:
    return step.now.at(step.sigma)


def heun(step: StepInputs) -> Tensor:
    """Asks the model again where Euler's step ends, and takes the mean of the two directions."""
    now, sigma = step.now, step.sigma
    end = step.denoise(now.at(sigma), sigma)
    # It goes on from `end.x`, since a cache may have corrected that for the steps that it skipped.
    return end.x + (now.sigma - sigma) / 2 * (end.direction.float() - now.direction)


def res_multistep(step: StepInputs) -> Tensor:
    """Corrects Euler's step by how the estimate of the finished latent has changed since the step before."""
    if not step.earlier:
        return euler(step)
    now, previous, sigma = step.now, step.earlier[0], step.sigma
    h, previous_h = math.log(now.sigma / sigma), math.log(previous.sigma / now.sigma)
    weight = (1 - (1 - sigma / now.sigma) / h) * h / previous_h
    return now.at(sigma) + weight * (now.denoised - previous.denoised)


def dpmpp_2m(step: StepInputs) -> Tensor:
    """Makes the same correction, by the midpoint rule."""
    if not step.earlier:
        return euler(step)
    now, previous, sigma = step.now, step.earlier[0], step.sigma
    h, previous_h = math.log(now.sigma / sigma), math.log(previous.sigma / now.sigma)
    weight = (1 - sigma / now.sigma) * h / previous_h / 2
    return now.at(sigma) + weight * (now.denoised - previous.denoised)


def euler_ancestral(step: StepInputs) -> Tensor:
    """Steps further than asked, and comes back with fresh noise."""
    now, sigma = step.now, step.sigma
    further = sigma**2 / now.sigma
    kept = (1 - sigma) / (1 - further)
    return kept * now.at(further) + math.sqrt(max(0, sigma**2 - (kept * further) ** 2)) * step.noise()


def twinflow(step: StepInputs) -> Tensor:
    """Goes all the way to the finished latent, and comes back with noise that is wholly fresh."""
    return add_noise(step.now.denoised, step.noise(), step.sigma)


def dpmpp_2m_sde(step: StepInputs) -> Tensor:
    """DPM++ 2M, with a part of the noise renewed at each step."""
    now, sigma = step.now, step.sigma
    h = _log_signal_to_noise(sigma) - _log_signal_to_noise(now.sigma)
    renewed = -math.expm1(-2 * h)
    estimate = now.denoised
    if step.earlier:
        previous = step.earlier[0]
        previous_h = _log_signal_to_noise(now.sigma) - _log_signal_to_noise(previous.sigma)
        estimate = estimate + h / previous_h / 2 * (estimate - previous.denoised)
    kept = sigma / now.sigma * math.exp(-h)
    return kept * now.x + (1 - sigma) * renewed * estimate + sigma * math.sqrt(renewed) * step.noise()


def er_sde(step: StepInputs) -> Tensor:
    """The third-order solver of the extended reverse-time SDE (arXiv 2309.06169).

    Its time is the noise-to-signal ratio, and its variable is `x / (1 - sigma) = clean + time * noise`. The estimate
    of the finished latent is carried across the step by as many derivatives as the earlier predictions give.
    """
    now = step.now
    start, end = _noise_to_signal(now.sigma), _noise_to_signal(step.sigma)
    times, width = np.linspace(end, start, ER_SDE_POINTS, endpoint=False, retstep=True)
    # Of what the latent holds at each of these times, this share is left at the step's end.
    shares = _er_sde_scale(end) / _er_sde_scale(times)
    kept = float(_er_sde_scale(end) / _er_sde_scale(start))
    weights = (
        end - start + width * shares.sum(),
        (end - start) ** 2 / 2 + width * (shares * (times - start)).sum(),
    )
    result = kept / (1 - now.sigma) * now.x + (1 - kept) * now.denoised
    for weight, derivative in zip(weights, _derivatives(now, *step.earlier), strict=False):
        result = result + float(weight) * derivative
    renewed = math.sqrt(max(0, end**2 - (kept * start) ** 2))
    return (1 - step.sigma) * (result + renewed * step.noise())


def _er_sde_scale(time: float | np.ndarray) -> np.ndarray:
    """The paper's noise scale function, which sets how much of the noise is renewed."""
    return time * (np.exp(time**0.3) + 10)


def _derivatives(*predictions: Prediction) -> list[Tensor]:
    """Returns the first and second derivatives of `denoised` by the noise-to-signal ratio, as far as they are known."""
    times = [_noise_to_signal(each.sigma) for each in predictions]
    slopes = [
        (predictions[index].denoised - predictions[index + 1].denoised) / (times[index] - times[index + 1])
        for index in range(len(predictions) - 1)
    ]
    if len(slopes) < 2:
        return slopes
    return [slopes[0], 2 * (slopes[0] - slopes[1]) / (times[0] - times[2])]


def _noise_to_signal(sigma: float) -> float:
    return sigma / (1 - sigma)


def _log_signal_to_noise(sigma: float) -> float:
    return math.log((1 - sigma) / sigma)


SAMPLERS = {
    "euler": Sampler(euler),
    "res_multistep": Sampler(res_multistep, first_steps_as_euler=1),
    "dpmpp_2m": Sampler(dpmpp_2m, first_steps_as_euler=1),
    "euler_ancestral": Sampler(euler_ancestral, adds_noise=True),
    "dpmpp_2m_sde": Sampler(dpmpp_2m_sde, adds_noise=True, starts_below_one=True),
    "heun": Sampler(heun),
    "er_sde": Sampler(er_sde, adds_noise=True, starts_below_one=True),
    # On a rectified flow, every step of DDIM is Euler's.
    "ddim": Sampler(euler, first_steps_as_euler=MAX_STEPS),
    "twinflow": Sampler(twinflow, adds_noise=True),
}
