"""Samplers, on a toy model and against diffusers' schedulers."""

import torch

from zimage.engine.denoiser import Denoiser
from zimage.sampling.noise import draw_noise, seeded


def test_the_model_takes_a_sigma_that_was_not_scheduled(pipe):
    runner, x = pipe.engine.load(), draw_noise((6, 64), seeded(0), torch.device("cpu"))
    planned, other = (Denoiser(runner, (2, 3), sigmas, None) for sigmas in ([1, 0.25, 0], [1, 0.5, 0]))
    caption = runner.caption("a cat")
    torch.testing.assert_close(other.for_caption(caption)(x, 0.25), planned.for_caption(caption)(x, 0.25))
