"""The noise levels that sampling passes through. A level becomes a sigma when it is shifted."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from zimage.sampling.beta import beta_quantiles

Level = TypeVar("Level", float, torch.Tensor)
# ComfyUI and stable-diffusion.cpp know a table of so many even levels, from 1 / TABLE to 1.
TABLE = 1000
# `linear_quadratic` removes this much of the noise in the first half of its steps.
LINEAR_DROP = 0.025


class Scheduler(NamedTuple):
    levels: Callable[[int, float], list[float]]
    """It takes the number of steps and the shift, and returns falling levels above 0."""
    is_shifted: bool = True
    """If not, its levels are the sigmas themselves."""
    starts_below_one: bool = False


def scheduled_sigmas(scheduler: str, steps: int, shift: float, strength: float = 1) -> list[float]:
    """Returns the sigmas of a named scheduler, down to 0. A few take more or fewer steps than were asked for."""
    chosen = SCHEDULERS[scheduler]
    return get_schedule(steps, shift if chosen.is_shifted else 1, chosen.levels(steps, shift), strength)


def get_schedule(steps: int, shift: float, levels: Sequence[float] = (), strength: float = 1) -> list[float]:
    """Returns one sigma more than the steps that run, down to 0. Any `levels` replace the evenly spaced ones.

    A `strength` below 1 keeps that share of the way, so the first step may be a part of one.
    """
    levels = levels or even(steps, shift)
    unshifted = torch.tensor([*levels, 0], dtype=torch.float32, device="cpu")
    kept = round(len(levels) * strength, 9)
    unshifted = unshifted[len(levels) - math.ceil(kept) :]
    if kept % 1:
        unshifted[0] = torch.lerp(unshifted[1], unshifted[0], kept % 1)
    first, *others = shifted(unshifted, shift).tolist()
    sigmas = [first]
    for sigma in others:
        # Close levels can round to the same FP32 number, and most samplers divide by a step's length.
        if sigma < min(sigmas[-1], 1):
            sigmas.append(sigma)
    return sigmas


def shifted(level: Level, shift: float) -> Level:
    return shift * level / (1 + (shift - 1) * level)


def even(steps: int, shift: float) -> list[float]:
    """The model's own schedule, rounded as diffusers rounds it."""
    return torch.linspace(1, 1 / steps, steps, dtype=torch.float32, device="cpu").tolist()


def simple(steps: int, shift: float) -> list[float]:
    return [(TABLE - TABLE * index // steps) / TABLE for index in range(steps)]


def discrete(steps: int, shift: float) -> list[float]:
    return np.linspace(1, 1 / TABLE, steps).tolist()


def normal(steps: int, shift: float) -> list[float]:
    """As in ComfyUI, the last level is the table's least sigma, so it is shifted twice."""
    return np.linspace(1, _least_sigma(shift), steps).tolist()


def sgm_uniform(steps: int, shift: float) -> list[float]:
    """It is `normal` with one step more, and without its last level."""
    return [1 + (_least_sigma(shift) - 1) * index / steps for index in range(steps)]


def ddim_uniform(steps: int, shift: float) -> list[float]:
    """It strides up the table from the second level. Where the stride is rounded down, there are extra steps."""
    stride = max(1, TABLE // steps)
    return [place / TABLE for place in reversed(range(2, TABLE + 1, stride))]


def beta(steps: int, shift: float) -> list[float]:
    """ComfyUI's. Steps that fall on the same place of the table are one step."""
    places = 1 + np.rint((TABLE - 1) * beta_quantiles(1 - np.arange(steps) / steps))
    return [place / TABLE for place in dict.fromkeys(places.tolist())]


def diffusers_beta(steps: int, shift: float) -> list[float]:
    """diffusers' `use_beta_sigmas`, which spaces the steps anew between the first and last of the even sigmas."""
    last = shifted(1 / steps, shift)
    return (last + (1 - last) * beta_quantiles(np.linspace(1, 0, steps))).tolist()


def kl_optimal(steps: int, shift: float) -> list[float]:
    return np.tan(np.linspace(math.atan(1), math.atan(_least_sigma(shift)), steps)).tolist()


def linear_quadratic(steps: int, shift: float) -> list[float]:
    """It falls along a line for half the steps, and then along the tangent parabola that ends at 0."""
    linear_steps = steps // 2
    if not linear_steps:
        return [1]
    slope = LINEAR_DROP / linear_steps
    curvature = (1 - slope * steps) / (steps - linear_steps) ** 2
    return [1 - slope * index - curvature * max(0, index - linear_steps) ** 2 for index in range(steps)]


def twinflow(steps: int, shift: float) -> list[float]:
    """Its authors end two steps at 0.6, and four at 0.5."""
    return np.linspace(0.999, 0.6 if steps <= 2 else 0.5, steps).tolist()


def _least_sigma(shift: float) -> float:
    return shifted(1 / TABLE, shift)


SCHEDULERS = {
    "even": Scheduler(even),
    "simple": Scheduler(simple),
    "beta": Scheduler(beta),
    "sgm_uniform": Scheduler(sgm_uniform),
    "normal": Scheduler(normal),
    "discrete": Scheduler(discrete),
    "ddim_uniform": Scheduler(ddim_uniform, starts_below_one=True),
    "kl_optimal": Scheduler(kl_optimal, is_shifted=False),
    "linear_quadratic": Scheduler(linear_quadratic, is_shifted=False),
    "diffusers_beta": Scheduler(diffusers_beta, is_shifted=False),
    "twinflow": Scheduler(twinflow),
}
