"""The quantiles of the distribution Beta(0.6, 0.6), by which two schedulers space their steps. It spares us SciPy."""

import numpy as np
from numpy.polynomial import Polynomial

SHAPE = 0.6
# Both are enough for FP64: each term is under half the one before, and each round cuts the error at least fivefold.
TERMS, ROUNDS = 60, 24


def beta_quantiles(shares: np.ndarray) -> np.ndarray:
    """Returns the x below which each share of the distribution lies.

    For x up to 1/2, the area below x is `x ** SHAPE * series(x)`. That is solved for x by fixed-point iteration, and
    the upper half follows by symmetry.
    """
    series = _area_series()
    whole_area = 2 * 0.5**SHAPE * series(0.5)
    areas = whole_area * np.minimum(shares, 1 - shares)
    x = np.full_like(areas, 0.5)
    for _ in range(ROUNDS):
        x = (areas / series(x)) ** (1 / SHAPE)
    # The median lies halfway between two places of ComfyUI's table, so it must be exact to be rounded as it is there.
    return np.select([shares < 0.5, shares > 0.5], [x, 1 - x], 0.5)


def _area_series() -> Polynomial:
    """Integrates `(t * (1 - t)) ** (SHAPE - 1)` term by term, with the binomial series of its second factor."""
    coefficients, binomial = [], 1.0
    for power in range(TERMS):
        coefficients.append(binomial / (SHAPE + power))
        binomial *= (power + 1 - SHAPE) / (power + 1)
    return Polynomial(coefficients)
