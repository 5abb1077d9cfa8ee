"""The noise levels that sampling passes through."""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import torch

Level = TypeVar("Level", float, torch.Tensor)
# ComfyUI picks its levels from a table of so many.
TABLE = 1000
BETA = 0.6


def get_schedule(steps: int, shift: float, levels: Sequence[float] = (), strength: float = 1) -> list[float]:
    """Returns one sigma more than the steps that run, down to 0. Any `levels` replace the evenly spaced ones.

    A `strength` below 1 keeps that share of the way, so the first step may be a part of one.
    """
    steps = len(levels) or steps
    even = torch.linspace(1, 1 / steps, steps, dtype=torch.float32, device="cpu")
    unshifted = torch.cat([even.new_tensor(levels) if levels else even, even.new_zeros(1)])
    kept = round(steps * strength, 9)
    unshifted = unshifted[steps - math.ceil(kept) :]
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


def scheduler_levels(scheduler: str, steps: int, shift: float) -> list[float]:
    """Returns the levels, before the shift, of one of ComfyUI's schedulers. The even ones need none."""
    if scheduler == "simple":
        return [(TABLE - TABLE * index // steps) / TABLE for index in range(steps)]
    if scheduler == "beta":
        places = (1 + bisect.bisect(_beta_thresholds(), 1 - index / steps) for index in range(steps))
        return [place / TABLE for place in dict.fromkeys(places)]
    if scheduler == "sgm_uniform":  # Its last level has been shifted once already.
        return [1 + (shifted(1 / TABLE, shift) - 1) * index / steps for index in range(steps)]
    return []


@functools.cache
def _beta_thresholds() -> list[float]:
    """Returns the beta distribution's cumulative share halfway between each two places of the table."""

    def integral(x: float) -> float:
        total, term = 0.0, x**BETA
        for n in range(60):
            total += term / (BETA + n)
            term *= x * (n + 1 - BETA) / (n + 1)
        return total

    whole = 2 * integral(0.5)
    halfways = ((place + 0.5) / (TABLE - 1) for place in range(TABLE - 1))
    return [integral(x) / whole if x <= 0.5 else 1 - integral(1 - x) / whole for x in halfways]
