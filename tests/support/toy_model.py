"""A model of one line, for testing samplers."""

import torch

from zimage.sampling.denoising import Prediction
from zimage.sampling.noise import draw_noise, seeded
from zimage.sampling.samplers import SAMPLERS, run_sampler

START = draw_noise((1, 50), seeded(0), torch.device("cpu"))


def toy(x, sigma):
    return Prediction(x, sigma, (2 * x + sigma).sin() - x)


def solve(name, x, sigmas, model=toy):
    generator = seeded(1)
    return run_sampler(
        SAMPLERS[name], model, x, sigmas, lambda _, x, __: x, lambda: torch.randn(x.shape, generator=generator)
    )
