"""Normalised attention guidance. To compare with deepbeepmeep/Wan2GP too, set WAN2GP_FOLDER to its checkout."""

import base64
import contextlib
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import serving
import tiny
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import paint, psnr

from zimage import ZImageControlNetPipeline, ZImagePipeline, ops
from zimage.pictures.other_tools import automatic1111
from zimage.pictures.other_tools.parameters import parse_parameters
from zimage.request.request import Request
from zimage.sampling.noise import seeded


def text(tokens):
    return torch.randn(tokens, tiny.TEXT_ENCODER["hidden_size"], generator=seeded(tokens))


def one_step(pipe, noise, prompt, negative, **settings):
    """Returns the model's direction at the time 0.25."""
    size = {"height": 8 * noise.shape[2], "width": 8 * noise.shape[3]}
    embeds = {"prompt_embeds": [prompt], "negative_prompt_embeds": [negative]}
    latent = pipe(**size, **embeds, latents=noise, sigmas=[0.75], flow_shift=1, output_type="latent", **settings).images
    return (latent[0] - noise[0]) / 0.75


@contextlib.contextmanager
def guiding_a_batch_of_two(transformer, scale, image_tokens, prompt_tokens):
    """Makes diffusers' first picture the guided one. The second has the same image tokens, and the negative prompt."""
    capped = []

    def guide(_, inputs):
        both = inputs[0].clone()
        wanted, unwanted = both[:, : image_tokens + prompt_tokens]
        pushed = scale * wanted + (1 - scale) * unwanted
        growth = pushed.norm(p=1, dim=1, keepdim=True) / wanted.norm(p=1, dim=1, keepdim=True)
        capped.append((growth > 3.5).any())
        guided = (wanted + pushed * growth.clamp(max=3.5) / growth) / 2
        both[0, : len(guided)], both[1, :image_tokens] = guided, guided[:image_tokens]
        return both

    with contextlib.ExitStack() as hooks:
        for block in transformer.layers:
            hooks.enter_context(block.attention.to_out[0].register_forward_pre_hook(guide))
        yield capped


@pytest.mark.parametrize(
    ("prompt_tokens", "negative_tokens", "scale"), [(20, 20, 2), (40, 9, 15), (10, 25, 2), (10, 40, 3), (33, 130, 3)]
)
def test_it_is_a_batch_of_two_that_share_their_image_tokens(pipe, reference, prompt_tokens, negative_tokens, scale):
    noise, prompt, negative = (
        torch.randn(1, 16, 8, 16, generator=seeded(0)),
        text(prompt_tokens),
        -text(negative_tokens),
    )
    filled = torch.cat([negative, *[negative[-1:]] * (prompt_tokens - negative_tokens)])
    padded_tokens = prompt_tokens + -prompt_tokens % 32
    with torch.no_grad(), guiding_a_batch_of_two(reference.transformer, scale, 32, padded_tokens) as capped:
        expected = reference.transformer([noise[0, :, None]] * 2, torch.full([2], 0.25), [prompt, filled])[0][0][:, 0]
    assert any(capped) or scale < 15
    torch.testing.assert_close(one_step(pipe, noise, prompt, negative, nag=scale), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(one_step(pipe, noise, prompt, negative), expected, atol=1e-2)


@pytest.fixture
def wan2gp(monkeypatch):
    def pay_attention(qkv):
        return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in qkv)).transpose(1, 2)

    monkeypatch.setitem(sys.modules, "shared.attention", SimpleNamespace(pay_attention=pay_attention))
    file = Path(os.environ["WAN2GP_FOLDER"], "models/z_image/z_image_transformer2d.py")
    return runpy.run_path(str(file))["ZImageTransformer2DModel"]


@pytest.mark.skipif("WAN2GP_FOLDER" not in os.environ, reason="needs Wan2GP, in WAN2GP_FOLDER")
@pytest.mark.parametrize(("prompt_tokens", "negative_tokens", "scale"), [(20, 20, 2), (40, 9, 1.5), (64, 33, 15)])
def test_against_wan2gp(wan2gp, pipe, reference, prompt_tokens, negative_tokens, scale):
    noise, prompt, negative = (
        torch.randn(1, 16, 6, 10, generator=seeded(0)),
        text(prompt_tokens),
        -text(negative_tokens),
    )
    theirs = wan2gp(**tiny.TRANSFORMER)
    theirs.load_state_dict(reference.transformer.state_dict())
    nag = {"scale": scale, "tau": 3.5, "alpha": 0.5, "neg_feats": negative}
    with torch.no_grad():
        [expected] = theirs([noise[:, :, None]], torch.tensor([0.25]), [prompt], NAG=nag)
    torch.testing.assert_close(one_step(pipe, noise, prompt, negative, nag=scale), expected[0, :, 0], atol=1e-4, rtol=0)


def test_only_attention_runs_twice(pipe):
    def calls(**settings):
        paint(pipe, num_inference_steps=1, **settings)  # That leaves the captions in their cache.
        with ops.trace() as counted:
            paint(pipe, num_inference_steps=1, **settings)
        return counted

    more = calls(nag=2, negative_prompt="blurry") - calls()
    layers = tiny.TRANSFORMER["n_layers"]
    assert {name: count for (name, _), count in more.items()} == {"attention": layers, "nag": layers, "rms_affine": 1}


def test_a_kept_negative_caption_serves_only_prompts_of_its_length(pipe):
    settings = {"prompt": "a cat on a mat in a hat", "negative_prompt": "fog", "nag": 2}
    expected = paint(pipe, **settings)
    pipe.engine.forget_prompts()
    paint(pipe, **settings | {"prompt": "a"})
    paint(pipe, negative_prompt="fog", guidance_scale=1)
    assert np.array_equal(paint(pipe, **settings), expected)


def test_a_control_nets_hints_reach_the_right_tokens(deep, tmp_path):
    """Next to no guidance gives the plain picture, although the negative caption has moved every token."""
    _, file = tiny.control_net("2.1", tmp_path / "union")
    pipe = ZImageControlNetPipeline.from_pretrained(deep[1], controlnet=file).to("cpu")
    settings = {"control_image": tiny.photo(80, 48), "num_inference_steps": 1}
    plain = paint(pipe, **settings)
    faint, strong = (paint(pipe, **settings, nag=scale, negative_prompt="fog " * 20) for scale in (1.00001, 3))
    assert psnr(faint, plain) > 90 > 60 > psnr(strong, plain)


def test_it_works_from_every_front_end(zimage):
    own = {"prompt": "a red circle", "negative_prompt": "a blue square", "nag": 2}
    generate = ["generate", "--model", "demo", "--device", "cpu", "-W", 32, "-H", 32, "--seed", 1]
    run = zimage(*generate, "-p", own["prompt"], "-n", own["negative_prompt"], "--nag", 2, "-o", "flags.png")
    assert "no effect" not in run.err
    expected, pipe = Path("flags.png").read_bytes(), serving.demo()
    assert Path(zimage("generate", "--from", "flags.png", "--device", "cpu").out.strip()).read_bytes() == expected
    Path("a.jsonl").write_text(json.dumps(own))
    assert Path(zimage(*generate, "--prompts", "a.jsonl", "-o", "out").out.strip()).read_bytes() == expected
    size = {"width": 32, "height": 32}
    assert np.array_equal(pipe(**own, **size, generator=seeded(1)).images[0], Image.open("flags.png"))
    assert not np.array_equal(pipe(own["prompt"], **size, generator=seeded(1)).images[0], Image.open("flags.png"))
    with serving.in_process(serving.demo) as server:
        body = own | size | {"seed": 1}
        openai = server.http.post("/v1/images/generations", json=body).json()["data"][0]["b64_json"]
        [sdapi] = server.http.post("/sdapi/v1/txt2img", json=body | {"cfg_scale": 7}).json()["images"]
    assert base64.b64decode(openai) == base64.b64decode(sdapi) == expected
    recipe = automatic1111.read(parse_parameters(Image.open("flags.png").text["parameters"])).finish()
    assert own.items() <= recipe.settings.items()


def test_turning_cfg_off_keeps_the_negative_prompt_that_it_needs():
    request = Request(guidance=2, negative_prompt="fog", nag=2)
    assert request.overridden({"guidance": 0}).negative_prompt == "fog"
    assert request.overridden({"guidance": 0, "nag": 1}).negative_prompt is None


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"dtype": "bfloat16", "quant": "int8", "attention": "int8"}])
def test_on_the_kernels_and_in_a_graph(harsh, options):
    settings = {"width": 528, "height": 400, "negative_prompt": "fog " * 20, "nag": 3}
    gpu = ZImagePipeline.from_pretrained(harsh.folder, **options).to("cuda")
    with ops.trace() as calls:
        first = paint(gpu, **settings)
    assert {reason for name, reason in calls if name == "nag"} == {None}
    with ops.trace() as calls:
        other_scale, again = paint(gpu, **settings | {"nag": 9}), paint(gpu, **settings)
    assert not [name for name, _ in calls if name == "nag"], "one graph serves every scale"
    assert np.array_equal(again, first)
    assert not np.array_equal(other_scale, first)
    cpu = ZImagePipeline.from_pretrained(harsh.folder, dtype="float32").to("cpu")
    assert psnr(first, paint(cpu, **settings)) > 35
