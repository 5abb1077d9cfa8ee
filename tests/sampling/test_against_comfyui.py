"""Our schedules and samplers beside ComfyUI's own functions. Set COMFYUI_FOLDER to its checkout to run these."""

import importlib
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from toy_model import START, solve, toy

from zimage.sampling.noise import seeded
from zimage.sampling.samplers import SAMPLERS
from zimage.sampling.schedules import scheduled_sigmas

pytestmark = pytest.mark.skipif("COMFYUI_FOLDER" not in os.environ, reason="needs ComfyUI, in COMFYUI_FOLDER")
COMFYUIS_SCHEDULERS = ["simple", "beta", "sgm_uniform", "normal", "ddim_uniform", "kl_optimal", "linear_quadratic"]


@pytest.fixture(scope="module")
def comfy():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(os.environ["COMFYUI_FOLDER"])
        patch.setattr(sys, "dont_write_bytecode", True)
        importlib.import_module("comfy.cli_args").args.cpu = True
        pytest.importorskip("comfy.samplers", reason="needs ComfyUI's requirements in this interpreter")
        yield sys.modules["comfy"]


def flow(comfy, shift):
    """Returns what ComfyUI knows of Z-Image's noise levels."""

    class Flow(comfy.model_sampling.ModelSamplingDiscreteFlow, comfy.model_sampling.CONST):
        pass

    return Flow(SimpleNamespace(sampling_settings={"shift": shift, "multiplier": 1.0}))


@pytest.mark.parametrize("name", COMFYUIS_SCHEDULERS)
def test_schedules(comfy, name):
    for shift in (1, 3, 6.5):
        for steps in (*range(2, 31), 50, 100, 600):
            theirs = comfy.samplers.calculate_sigmas(flow(comfy, shift), name, steps).tolist()
            assert scheduled_sigmas(name, steps, shift) == pytest.approx(theirs, abs=1e-6), (shift, steps)


@pytest.mark.parametrize("scheduler", ["simple", "normal", "ddim_uniform", "kl_optimal", "linear_quadratic"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_that_are_given_the_same_noise(comfy, name, scheduler):
    def model(x, sigma):
        return toy(x, sigma.item()).denoised

    sampling, generator = flow(comfy, 3), seeded(1)
    patcher = SimpleNamespace(get_model_object=lambda name: sampling)
    model.inner_model = SimpleNamespace(model_patcher=patcher, inner_model=SimpleNamespace(model_sampling=sampling))
    options = {"disable": True}
    if SAMPLERS[name].adds_noise:
        options["noise_sampler"] = lambda *_: torch.randn(START.shape, generator=generator)
    sigmas = comfy.samplers.calculate_sigmas(sampling, scheduler, 8)
    theirs = comfy.samplers.sampler_object("lcm" if name == "twinflow" else name).sampler_function(
        model, START, sigmas, **options
    )

    if SAMPLERS[name].starts_below_one:
        sigmas = comfy.k_diffusion.sampling.offset_first_sigma_for_snr(sigmas, sampling)
    torch.testing.assert_close(solve(name, START, sigmas.tolist()), theirs, atol=1e-4, rtol=0)
