"""Schedules, against their formulas, SciPy and diffusers. test_against_comfyui.py runs ComfyUI's own."""

import math

import diffusers
import numpy as np
import pytest
import scipy.stats
import serving
import torch
from tiny import paint, photo, psnr

from zimage import ZImagePipeline
from zimage.engine import Overrides, StartNoise
from zimage.request.request import SCHEDULER, Request
from zimage.sampling.beta import beta_quantiles
from zimage.sampling.noise import seeded
from zimage.sampling.schedules import SCHEDULERS, get_schedule, scheduled_sigmas

STEPS = [1, 2, 7, 8, 50, 300]


def shift(level):
    return 3 * level / (1 + 2 * level)


def test_every_scheduler_can_be_asked_for():
    assert SCHEDULERS.keys() == SCHEDULER.titles.keys()


def test_the_beta_quantiles_are_scipys():
    shares = np.linspace(0, 1, 1001)
    assert beta_quantiles(shares) == pytest.approx(scipy.stats.beta.ppf(shares, 0.6, 0.6), abs=1e-14)


@pytest.mark.parametrize("steps", STEPS)
def test_each_schedule_follows_its_formula(steps):
    least, along = shift(0.001), np.arange(steps) / max(1, steps - 1)
    beta_places = 1 + np.rint(999 * scipy.stats.beta.ppf(1 - np.arange(steps) / steps, 0.6, 0.6))
    formulas = {
        "even": shift(1 - np.arange(steps) / steps),
        "simple": shift(1 - 1000 * np.arange(steps) // steps / 1000),
        "beta": shift(np.unique(beta_places)[::-1] / 1000),
        "sgm_uniform": shift(1 + (least - 1) * np.arange(steps) / steps),
        "normal": shift(1 + (least - 1) * along),
        "discrete": shift(1 - 0.999 * along),
        "ddim_uniform": shift(np.arange(2, 1001, 1000 // steps)[::-1] / 1000),
        "kl_optimal": np.tan((1 - along) * math.pi / 4 + along * math.atan(least)),
    }
    for name, sigmas in formulas.items():
        assert scheduled_sigmas(name, steps, 3) == pytest.approx([*sigmas, 0], abs=1e-6), name


@pytest.mark.parametrize("steps", [4, 7, 8, 50])
def test_linear_quadratic_is_a_line_and_then_its_tangent_parabola(steps):
    half, removed = steps // 2, 1 - np.array(scheduled_sigmas("linear_quadratic", steps, 3))
    assert removed[: half + 1] == pytest.approx(np.linspace(0, 0.025, half + 1), abs=1e-6)
    parabola = np.polynomial.Polynomial.fit(np.arange(half, steps + 1), removed[half:], 2)
    assert parabola(np.arange(half, steps + 1)) == pytest.approx(removed[half:], abs=1e-6)
    assert parabola.deriv()(half) == pytest.approx(0.025 / half, abs=1e-6)


@pytest.mark.parametrize("steps", STEPS)
def test_diffusers_beta_is_diffusers(steps):
    oracle = diffusers.FlowMatchEulerDiscreteScheduler(shift=5, use_beta_sigmas=True)
    oracle.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
    assert scheduled_sigmas("diffusers_beta", steps, 5) == pytest.approx(oracle.sigmas.tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(diffusers.ZImagePipeline, {}), (diffusers.ZImageImg2ImgPipeline, {"image": photo(80, 48), "strength": 0.6})],
)
def test_a_pipeline_whose_scheduler_uses_beta_sigmas_draws_diffusers_picture(pipe, reference, kind, settings):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3, use_beta_sigmas=True)
    ours = ZImagePipeline.from_pipe(pipe, scheduler=scheduler)
    theirs = kind(**reference.components | {"scheduler": scheduler})
    settings = settings | {"num_inference_steps": 4}
    assert psnr(paint(ours, **settings), paint(theirs, **settings)) > 90


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_falls_to_zero_at_any_length_shift_and_strength(name):
    for steps, flow_shift, strength in [(1, 3, 1), (3, 0.01, 0.5), (1000, 1000, 1), (10_000, 3, 0.001)]:
        sigmas = np.array(scheduled_sigmas(name, steps, flow_shift, strength))
        assert 0 < sigmas[0] <= 1
        assert sigmas[-1] == 0
        assert (np.diff(sigmas) < 0).all()


@pytest.mark.parametrize("steps", [1, 8, 10, 50])
def test_strength_is_continuous_and_keeps_the_schedules_own_steps(steps):
    whole = get_schedule(steps, 3)
    for kept in range(steps + 1):
        assert get_schedule(steps, 3, strength=kept / steps) == whole[steps - kept :]
    for strength in (0.26, 0.37, 0.9, 0.999):
        first, *rest = get_schedule(steps, 3, strength=strength)
        assert first == pytest.approx(shift(strength), abs=1e-6)
        assert rest == [sigma for sigma in whole if sigma < first - 1e-6]


def test_a_schedule_that_starts_below_one_scales_its_noise_as_comfyui_does():
    engine, noise = serving.demo().engine, torch.randn(serving.demo().engine.latent_shape(32, 32), generator=seeded(0))

    def draw(noise, **settings):
        request = engine.prepare(Request(prompt="a red circle", width=32, height=32, **settings))
        [picture] = engine.generate_many([request], overrides=[Overrides(noise=StartNoise(noise))])
        return picture.to_tensor()

    first_sigma = scheduled_sigmas("ddim_uniform", 2, 3)[0]
    by_hand = draw(first_sigma * noise, sigmas=(0.502, 0.002))
    assert torch.equal(draw(noise, steps=2, scheduler="ddim_uniform"), by_hand)


def test_the_shift_is_said_to_have_no_effect_on_a_schedule_that_has_none():
    [notice] = serving.demo().engine.prepare(Request(scheduler="linear_quadratic", shift=5)).notices
    assert notice.startswith("`shift` has no effect")
