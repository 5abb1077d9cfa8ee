"""TwinFlow. To compare with its authors' code too, set TWINFLOW_FOLDER to a checkout of inclusionAI/TwinFlow.

That code needs diffusers 0.36.
"""

import copy
import importlib
import json
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import random_checkpoint as published
import tiny
import torch

from zimage import ZImagePipeline
from zimage.errors import CheckpointError
from zimage.pictures.metadata import request_of
from zimage.request.request import Request
from zimage.sampling.noise import seeded

SHAPE = 1, 16, 6, 10
TEXT = torch.randn(20, tiny.TEXT_ENCODER["hidden_size"], generator=seeded(1))


@pytest.fixture(scope="module")
def twinflow(reference, tmp_path_factory):
    """The reference with a second time embedding, in a folder whose scheduler still has Turbo's shift."""
    transformer = copy.deepcopy(reference.transformer)
    transformer.t_embedder_2 = copy.deepcopy(transformer.t_embedder)
    for name, weight in transformer.t_embedder_2.state_dict(prefix="t_embedder_2.").items():
        weight.copy_(published.random_values(name, weight.shape))
    whole = diffusers.ZImagePipeline(**reference.components | {"transformer": transformer})
    whole.save_pretrained(folder := tmp_path_factory.mktemp("hub"))
    pipe = ZImagePipeline.from_pretrained(folder, dtype=torch.float32).to("cpu")
    return SimpleNamespace(reference=whole, folder=folder, pipe=pipe)


def our_latent(pipe, steps):
    return pipe(None, 48, 80, steps, prompt_embeds=[TEXT], generator=seeded(0), output_type="latent").images


@pytest.mark.parametrize(("steps", "sigmas"), [(2, [0.999, 0.6]), (None, [0.999, 0.832667, 0.666333, 0.5])])
def test_each_step_predicts_the_picture_and_adds_fresh_noise(twinflow, steps, sigmas):
    transformer, generator = twinflow.reference.transformer, seeded(0)

    def add_target(_, inputs, embedded):
        return embedded + inputs[0] / 1000 * transformer.t_embedder_2(-inputs[0])

    clean = None
    with torch.no_grad(), transformer.t_embedder.register_forward_hook(add_target):
        for sigma in sigmas:
            noise = torch.randn(SHAPE, generator=generator)
            x = noise if clean is None else (1 - sigma) * clean + sigma * noise
            clean = x + sigma * transformer([x[0, :, None]], torch.tensor([1 - sigma]), [TEXT])[0][0][:, 0]
    torch.testing.assert_close(our_latent(twinflow.pipe, steps), clean, atol=2e-3, rtol=0)


@pytest.mark.skipif("TWINFLOW_FOLDER" not in os.environ, reason="needs TwinFlow, in TWINFLOW_FOLDER")
@pytest.mark.parametrize(("steps", "gaps"), [(2, [0.001, 0.6]), (4, [0.001, 0.5])])
def test_against_its_authors(twinflow, monkeypatch, steps, gaps):
    monkeypatch.syspath_prepend(os.environ["TWINFLOW_FOLDER"])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "services.tools", SimpleNamespace(create_logger=logging.getLogger))
    modeling = importlib.import_module("diffusers_patch.z_image.modeling_z_image")
    wrapper = modeling.ZImageTransformer2DModelWrapper.from_pretrained(twinflow.folder, subfolder="transformer")
    model = modeling.GenTransformer(wrapper, vae_scale_factor=8, aux_time_embed=True)
    sampler = importlib.import_module("unified_sampler").UnifiedSampler()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        *_, expected = sampler.sampling_loop(
            torch.randn(SHAPE), model, steps, stochast_ratio=1.0, rfba_gap_steps=gaps, c=[TEXT[None], torch.ones(1, 20)]
        )
    torch.testing.assert_close(our_latent(twinflow.pipe, steps), expected, atol=2e-3, rtol=0)


def test_it_is_recognised_in_a_single_file_of_any_name_and_after_converting(twinflow, files, zimage):
    tensors = tiny.single_file_tensors(twinflow.reference)["diffusion_model"]
    single = tiny.save(Path("z_image_turbo.safetensors"), tensors)
    generate = ["generate", "--model", twinflow.folder, "--device", "cpu", "-p", "a cat", "-W", 32, "-H", 32, "-s", 1]
    assert zimage("convert", "--diffusion-model", single, "--quant", "q8_0", "-o", "small.gguf").code == 0
    pictures = []
    for flags in ([], ["--diffusion-model", single], ["--diffusion-model", "small.gguf"]):
        run = zimage(*generate, *flags)
        assert "4 steps" in run.err
        assert "sampler twinflow, scheduler twinflow, twinflow in float32" in run.err
        pictures.append(tiny.pixels(run.out.strip()))
    assert np.array_equal(pictures[0], pictures[1])
    assert tiny.psnr(pictures[2], pictures[0]) > 35

    del tensors["t_embedder_2.mlp.2.bias"]
    with pytest.raises(CheckpointError, match=r"lacks the tensor t_embedder_2\.mlp\.2\.bias"):
        ZImagePipeline.from_files(**files | {"diffusion_model": tiny.save(Path("cut.safetensors"), tensors)})


@pytest.mark.parametrize(
    "settings",
    [{}, {"sampler": "euler"}, {"scheduler": "even"}, {"sigmas": (1, 0.5)}, {"hires": 1.5}, {"nag": 2, "steps": 2}],
    ids=str,
)
def test_the_record_redraws_it_also_with_turbos_defaults(twinflow, settings):
    engine = twinflow.pipe.engine
    first = engine.generate(Request(prompt="a cat", width=32, height=32, **settings))
    assert not first.request.notices
    assert engine.prepare(request_of(json.loads(json.dumps(first.record)))).passes == first.request.passes
