"""Samplers, on a toy model and against diffusers' schedulers."""

import json
from pathlib import Path

import diffusers
import numpy as np
import serving
import torch
from PIL import Image

from zimage.engine.denoiser import Denoiser
from zimage.pictures.metadata import read_metadata
from zimage.sampling.denoising import Prediction
from zimage.sampling.noise import draw_noise, seeded
from zimage.sampling.samplers import SAMPLERS
from zimage.sampling.schedules import get_schedule


def test_the_model_takes_a_sigma_that_was_not_scheduled(pipe):
    runner, x = pipe.engine.load(), draw_noise((6, 64), seeded(0), torch.device("cpu"))
    planned, other = (Denoiser(runner, (2, 3), sigmas, None) for sigmas in ([1, 0.25, 0], [1, 0.5, 0]))
    caption = runner.caption("a cat")
    torch.testing.assert_close(other.for_caption(caption)(x, 0.25), planned.for_caption(caption)(x, 0.25))


def toy(x, sigma):
    return Prediction(x, sigma, (2 * x + sigma).sin() - x)


def test_res_multistep_is_diffusers_second_order_solver():
    sigmas, x = get_schedule(8, 3), draw_noise((50,), seeded(0), torch.device("cpu"))
    ours = SAMPLERS["res_multistep"](toy, x, sigmas, lambda _, x, __: x)
    assert not torch.allclose(ours, SAMPLERS["euler"](toy, x, sigmas, lambda _, x, __: x), atol=0.01)
    oracle = diffusers.EDMDPMSolverMultistepScheduler(solver_type="heun", lower_order_final=False)
    oracle.set_timesteps(8)
    oracle.sigmas = torch.tensor(sigmas)
    oracle.convert_model_output = lambda denoised, sample: denoised
    for sigma, timestep in zip(sigmas, oracle.timesteps, strict=False):
        x = oracle.step(toy(x, sigma).denoised, timestep, x).prev_sample
    torch.testing.assert_close(ours, x)


def test_a_sampler_works_from_every_front_end(zimage):
    generate = ["generate", "--model", "demo", "--device", "cpu", "-W", 32, "-H", 32, "--seed", 1]
    zimage(*generate, "-p", "a red circle", "-o", "euler.png")
    zimage(*generate, "-p", "a red circle", "--sampler", "res_multistep", "-o", "flag.png")
    expected = Path("flag.png").read_bytes()
    assert not np.array_equal(Image.open("flag.png"), Image.open("euler.png"))
    assert "sampler" not in read_metadata(Path("euler.png")).record
    assert "Sampler: Res Multistep," in read_metadata(Path("flag.png")).text

    Path("a.csv").write_text("prompt,sampler\na red circle,res_multistep\n")
    assert Path(zimage(*generate, "--prompts", "a.csv", "-o", "out").out.strip()).read_bytes() == expected
    assert Path(zimage("generate", "--from", "flag.png", "--device", "cpu").out.strip()).read_bytes() == expected
    [image] = serving.demo()("a red circle", 32, 32, sampler="res_multistep", generator=seeded(1)).images
    assert np.array_equal(image, Image.open("flag.png"))
    assert json.loads(image.info["zimage"])["sampler"] == "res_multistep"
    with serving.in_process(serving.demo) as server:
        reply = server.images.generate(
            prompt="a red circle", size="32x32", extra_body={"seed": 1, "sampler": "res_multistep"}
        )
    assert serving.data_of(reply.data[0]) == expected
