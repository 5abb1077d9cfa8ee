"""Samplers, on a toy model and against diffusers' schedulers."""

import itertools
import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import serving
import tiny
import torch
from PIL import Image
from tiny import psnr
from toy_model import START, solve, toy

from zimage.engine.denoiser import Denoiser
from zimage.errors import InputError
from zimage.model.dit import DiT
from zimage.pictures.metadata import read_metadata
from zimage.pictures.reading import from_python
from zimage.request.request import SAMPLER, Request
from zimage.sampling import progressive
from zimage.sampling.caching import cached
from zimage.sampling.denoising import Prediction
from zimage.sampling.noise import draw_noise, seeded
from zimage.sampling.samplers import SAMPLERS, run_sampler
from zimage.sampling.schedules import SCHEDULERS, get_schedule
from zimage.sampling.tiling import tiled


def test_the_model_takes_a_sigma_that_was_not_scheduled(pipe):
    runner, x = pipe.engine._model.load(), draw_noise((6, 64), seeded(0), torch.device("cpu"))
    planned, other = (Denoiser(runner, (2, 3), sigmas, False) for sigmas in ([1, 0.25, 0], [1, 0.5, 0]))
    caption = runner.prompts.caption("a cat")
    torch.testing.assert_close(other.for_caption(caption)(x, 0.25), planned.for_caption(caption)(x, 0.25))


@pytest.mark.parametrize(("name", "rule"), [("res_multistep", "heun"), ("dpmpp_2m", "midpoint")])
def test_the_multistep_samplers_are_diffusers_second_order_solvers(name, rule):
    sigmas, x = get_schedule(8, 3), START
    oracle = diffusers.EDMDPMSolverMultistepScheduler(solver_type=rule, lower_order_final=False)
    oracle.set_timesteps(8)
    oracle.sigmas = torch.tensor(sigmas)
    oracle.convert_model_output = lambda denoised, sample: denoised
    for sigma, timestep in zip(sigmas, oracle.timesteps, strict=False):
        x = oracle.step(toy(x, sigma).denoised, timestep, x).prev_sample
    torch.testing.assert_close(solve(name, START, sigmas), x)
    assert not torch.allclose(x, solve("euler", START, sigmas), atol=0.01)


@pytest.mark.parametrize("name", ["euler_ancestral", "dpmpp_2m_sde"])
def test_the_stochastic_samplers_are_diffusers(name):
    sigmas, x, generator = [0.999, *get_schedule(8, 3)[1:]], START, seeded(1)
    if name == "euler_ancestral":
        oracle = diffusers.LTXEulerAncestralRFScheduler()
        oracle.set_timesteps(sigmas=sigmas)
    else:
        oracle = diffusers.DPMSolverMultistepScheduler(
            algorithm_type="sde-dpmsolver++",
            use_flow_sigmas=True,
            prediction_type="flow_prediction",
            lower_order_final=False,
        )
        oracle.set_timesteps(8)
        oracle.sigmas = torch.tensor(sigmas)
    for sigma, timestep in zip(sigmas[:-1], oracle.timesteps, strict=False):
        x = oracle.step(-toy(x, sigma).direction, timestep, x, generator=generator).prev_sample
    torch.testing.assert_close(solve(name, START, sigmas), x, atol=1e-4, rtol=0)


def test_every_sampler_can_be_asked_for():
    assert SAMPLERS.keys() == SAMPLER.titles.keys()


def test_heun_is_diffusers():
    oracle, x = diffusers.FlowMatchHeunDiscreteScheduler(shift=3), START
    oracle.set_timesteps(8)
    for timestep in oracle.timesteps:
        x = oracle.step(-toy(x, timestep.item() / 1000).direction, timestep, x).prev_sample
    torch.testing.assert_close(solve("heun", START, oracle.sigmas.unique_consecutive().tolist()), x)


def test_heun_keeps_the_caches_correction():
    """Where the direction is linear in sigma, the skipped forwards then lose nothing."""

    def linear(x, sigma):
        forwards.append(sigma)
        return Prediction(x, sigma, sigma * START)

    sigmas, forwards = get_schedule(30, 1), []
    skipping = solve("heun", START, sigmas, cached(linear, sigmas))
    assert len(forwards) == 25
    torch.testing.assert_close(skipping, solve("heun", START, sigmas, linear))


def test_heun_shows_the_model_the_photo_outside_the_mask_within_a_step_too(monkeypatch):
    seen = []
    for_caption = Denoiser.for_caption

    def watched(*arguments):
        denoise = for_caption(*arguments)
        return lambda x, sigma: seen.append(x) or denoise(x, sigma)

    monkeypatch.setattr(Denoiser, "for_caption", watched)
    photo, mask = tiny.photo(32, 16), tiny.box_mask((32, 16), (0, 0, 16, 16))
    images = {"init_image": from_python("init_image", photo), "mask": from_python("mask", mask)}
    tiny.draw(serving.demo(), prompt="a red circle", steps=2, sampler="heun", **images)
    _, within_step, after_step = seen
    assert [torch.equal(*patches) for patches in zip(within_step, after_step, strict=True)] == [False, True]


def test_er_sde_solves_its_equation():
    """With an estimate that depends on the time alone, and no fresh noise, the exact solution is one integral."""

    def estimate(time):
        return np.sin(time)

    def scale(time):
        return time * (np.exp(time**0.3) + 10)

    def model(x, sigma):
        return Prediction(x, sigma, (estimate(sigma / (1 - sigma)) - x) / sigma)

    def slope(time, y):
        return (np.log(scale(time + 1e-6)) - np.log(scale(time - 1e-6))) / 2e-6 * (y - estimate(time))

    def error(steps):
        times, x = np.linspace(3, 1, steps + 1), torch.ones(1, dtype=torch.float64)
        sigmas = (times / (1 + times)).tolist()
        x = run_sampler(SAMPLERS["er_sde"], model, x / 4, sigmas, lambda _, x, __: x, lambda: 0)
        return abs(2 * x.item() - exact)

    exact = scipy.integrate.solve_ivp(slope, (3, 1), [1.0], rtol=1e-9, atol=1e-9).y[0, -1]
    # Twice the steps would halve a first-order error. This one tends to a quarter, as its first step is of first order.
    assert error(40) < error(20) / 3 < error(10) / 9 < 1e-3


def test_er_sde_gives_the_numbers_of_comfyui_0_33():
    theirs = [-1.19322, -1.08993, -0.60978, -0.97743]
    ours = solve("er_sde", START, [0.999, *get_schedule(8, 3)[1:]])
    assert ours[0, :4].tolist() == pytest.approx(theirs, abs=1e-4)


def test_ddim_is_euler_and_says_so():
    engine, settings = serving.demo().engine, {"prompt": "a red circle", "seed": 1}
    ddim = engine.prepare(Request(sampler="ddim", **settings))
    assert ddim.passes == engine.prepare(Request(**settings)).passes
    assert ddim.notices == ("`sampler` has no effect here: the other settings give the same picture without it.",)


@pytest.mark.parametrize(
    ("sampler", "scheduler"),
    sorted(
        {
            *itertools.product(SAMPLERS, ["even", "beta"]),
            *zip(itertools.cycle(reversed(SAMPLERS)), list(SCHEDULERS)[1:]),
        }
    ),
)
def test_each_sampler_draws_what_is_asked_and_repeats_it(sampler, scheduler):
    settings = {"prompt": "a red circle", "seed": 1, "sampler": sampler, "scheduler": scheduler, "steps": 5}
    red, green, _ = (picture := tiny.draw(serving.demo(), **settings)).getpixel((64, 64))
    assert red > 200 > 60 > green
    assert np.array_equal(tiny.draw(serving.demo(), **settings), picture)


def test_tiles_blend_to_the_whole_for_a_model_that_sees_each_place_alone():
    x = draw_noise((13 * 30, 4), seeded(0), torch.device("cpu"))
    places = []
    denoise = tiled(lambda place: places.append(place) or toy, (13, 30), (8, 8))
    torch.testing.assert_close(denoise(x, 0.5).direction, toy(x, 0.5).direction)
    assert [(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in places] == [(8, 8)] * 10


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


def test_the_dct_is_scipys():
    x = draw_noise((3, 14, 130), seeded(0), torch.device("cpu"))
    spectrum = torch.from_numpy(scipy.fft.dctn(x.numpy(), axes=(1, 2), norm="ortho"))
    torch.testing.assert_close(progressive.dct(x), spectrum, atol=1e-5, rtol=0)
    torch.testing.assert_close(progressive.inverse_dct(spectrum), x, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(16, 128, 128), (16, 90, 170)])
def test_growing_keeps_the_noise_white_and_at_its_level(shape):
    noise, sigma = draw_noise(shape, seeded(0), torch.device("cpu")), 0.8
    small = progressive.shrink_noise(noise, 2)
    assert small.std().item() == pytest.approx(1, abs=0.01)
    grown, level = progressive.grow(sigma * small + (1 - sigma) * 3, sigma, noise)
    assert sigma < level < 1
    torch.testing.assert_close(grown, level * noise + (1 - level) * 3, atol=1e-4, rtol=0)


def test_three_of_turbos_steps_are_small_and_the_last_never_is():
    assert progressive.count_small_steps(get_schedule(8, 3), 128, 128) == 3
    assert progressive.count_small_steps(get_schedule(1, 3), 128, 128) == 0
    assert progressive.count_small_steps([1, 0.99, 0.98, 0], 128, 128) == 2


def test_progressive_draws_the_seeds_picture_and_is_recorded(zimage):
    generate = ["generate", "--model", "demo", "--device", "cpu", "-p", "a red circle", "-W", 256, "-H", 256]
    generate += ["--seed", 1, "--quant", "int8", "--cfg-scale", 1.5]
    zimage(*generate, "-o", "plain.png")
    assert "progressive" in zimage(*generate, "--progressive", "-o", "small.png").err
    assert 25 < psnr(Image.open("small.png"), Image.open("plain.png"), 255) < 60
    again = ["generate", "--from", "small.png", "--device", "cpu"]
    assert Path(zimage(*again).out.strip()).read_bytes() == Path("small.png").read_bytes()
    assert Path(zimage(*again, "--no-progressive").out.strip()).read_bytes() == Path("plain.png").read_bytes()
    assert "cannot take --init-image" in zimage(*generate, "--progressive", "-i", "plain.png").err


def test_the_cache_comes_closer_than_fewer_steps_at_the_same_cost(monkeypatch):
    pipe, forwards, forward = serving.demo(), [], DiT.__call__
    monkeypatch.setattr(DiT, "__call__", lambda *arguments: forwards.append(1) or forward(*arguments))
    for seed, prompt in enumerate(["a red circle", "a blue square in the top left"]):
        settings = {"prompt": prompt, "seed": seed, "shift": 6}
        full = tiny.draw(pipe, steps=50, **settings)
        forwards.clear()
        skipping = tiny.draw(pipe, steps=50, cache=True, **settings)
        assert len(forwards) == 22
        assert psnr(skipping, full, 255) > psnr(tiny.draw(pipe, steps=22, **settings), full, 255) + 3
    with pytest.raises(InputError, match="12 steps or more"):
        pipe("a red circle", cache=True)
