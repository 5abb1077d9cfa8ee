"""Skips forwards of a long schedule, along which the model's direction changes slowly."""

import itertools
import math

from torch import Tensor

from zimage.sampling.denoising import Denoise, Prediction

MIN_CACHED_STEPS = 12
COMPUTED_SHARE = 0.44
# Below 1, the forwards come closer together towards the end, where a shifted schedule's steps are long.
SPACING_POWER = 0.8


def computed_steps(steps: int) -> set[int]:
    """Returns the steps that run the model. They are fixed, so the host never waits for the device to decide."""
    gaps = max(1, math.floor(COMPUTED_SHARE * steps) - 2)
    return {0, *(1 + round((steps - 2) * (gap / gaps) ** SPACING_POWER) for gap in range(gaps + 1))}


def cached(denoise: Denoise, sigmas: list[float]) -> Denoise:
    """Returns a `denoise` that repeats its last direction at the skipped sigmas.

    The next forward shows how the direction changed meanwhile, and moves the latent to where that would have led.
    """
    computed = computed_steps(len(sigmas) - 1)
    steps = enumerate(itertools.pairwise(sigmas))
    skipped_lengths = {sigma: sigma - following for index, (sigma, following) in steps if index not in computed}
    last: Prediction | None = None

    def denoise_or_skip(x: Tensor, sigma: float) -> Prediction:
        nonlocal last
        if last and sigma in skipped_lengths:
            return Prediction(x, sigma, last.direction)
        before, last = last, denoise(x, sigma)
        if not before:
            return last
        between = ((at, length) for at, length in skipped_lengths.items() if sigma < at < before.sigma)
        weight = sum(length * (before.sigma - at) / (before.sigma - sigma) for at, length in between)
        return last._replace(x=x + weight * (last.direction.float() - before.direction))

    return denoise_or_skip
