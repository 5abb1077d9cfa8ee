"""Classifier-free guidance."""

import math

from torch import Tensor

from zimage.sampling.denoising import Denoise, Prediction, model_times


def guided(positive: Denoise, negative: Denoise, scale: float, until: float, max_growth: float) -> Denoise:
    """Returns a `denoise` that steers away from the negative one.

    It stops after the model time `until`. `max_growth` limits the guided direction's length over the unguided one's.
    """

    def denoise(x: Tensor, sigma: float) -> Prediction:
        prediction = positive(x, sigma)
        if model_times([sigma]).item() > until:
            return prediction
        unguided = prediction.direction.float()
        direction = unguided + scale * (unguided - negative(x, sigma).direction)
        if max_growth < math.inf:
            direction = direction * (max_growth * unguided.norm() / direction.norm()).clamp(max=1)
        return prediction._replace(direction=direction)

    return denoise
