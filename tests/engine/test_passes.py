"""Each setting applies to the passes that it is for, alone and in pairs."""

import base64
import json
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import serving
import tiny
import torch
from PIL import Image
from tiny import as_its_authors, box_mask, control_net, paint, photo, psnr

from zimage import ZImageControlNetInpaintPipeline, ZImagePipeline, save_picture
from zimage.engine import Engine
from zimage.errors import InputError
from zimage.model.control import ControlNet
from zimage.model.dit import DiT
from zimage.pictures.metadata import request_of
from zimage.pictures.reading import from_python
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.sampling.noise import seeded
from zimage.sampling.samplers import SAMPLERS
from zimage.sampling.schedules import SCHEDULERS, scheduled_sigmas

PHOTO = from_python("init_image", photo(56, 40))
MASKED = {"init_image": PHOTO, "mask": from_python("mask", box_mask((56, 40), (3, 3, 21, 18)))}
WHITE_ON_CLEAR = Image.merge("LA", [Image.new("L", (56, 40), 255), MASKED["mask"].image])
PARTNERS = 2
# For each setting: some values, and what it needs beside it.
SETTINGS = {
    "width": ([40], {}),
    "height": ([48], {}),
    "steps": ([1, 2], {}),
    "guidance": ([2], {}),
    "negative_prompt": (["blurry"], {"guidance": 3}),
    "nag": ([2], {"negative_prompt": "blurry"}),
    "cfg_truncation": ([0.05, 0.9], {"guidance": 3}),
    "cfg_normalization": ([0.5], {"guidance": 3}),
    "shift": ([1], {}),
    "sigmas": ([(1, 0.5), (0.9, 0.6, 0.3)], {}),
    "sampler": (list(SAMPLERS)[1:], {}),
    "scheduler": (list(SCHEDULERS)[1:], {}),
    "progressive": ([True], {}),
    "cache": ([True], {"steps": 12}),
    "variation": ([0.3], {}),
    "variation_seed": ([7], {"variation": 0.3}),
    "variety": ([0.5], {}),
    "strength": ([0, 0.3], {"init_image": PHOTO}),
    "denoise": ([0.4, 1], {}),
    "mask_marks": (["clear"], MASKED | {"mask": from_python("mask", WHITE_ON_CLEAR)}),
    "mask_blur": ([0, 4], MASKED),
    "image_fit": (["stretch"], {"init_image": PHOTO, "height": 64}),
    "mask_fill": (["surroundings"], MASKED | {"strength": 0.5}),
    "mask_fit": (["nearest"], MASKED),
    "only_masked": ([True], MASKED | {"init_image": from_python("init_image", photo(224, 160))}),
    "mask_padding": ([2], MASKED | {"only_masked": True}),
    "outpaint": ([(16, 0, 0, 0)], {"init_image": PHOTO}),
    "control_strength": ([0, 0.4], {"control_image": from_python("control_image", photo(32, 32, 1))}),
    "tags_as_words": ([True], {}),
    "hires": ([1.5], {}),
    "hires_strength": ([0, 0.8], {"hires": 1.5}),
    "hires_steps": ([1, 3], {"hires": 1.5}),
    "hires_sampler": (list(SAMPLERS), {"hires": 1.5}),
    "hires_scheduler": (list(SCHEDULERS), {"hires": 1.5}),
    "hires_seed": ([0, 5], {"hires": 1.5}),
    "hires_tile": ([64, 128], {"hires": 2.5}),
}


@pytest.fixture(scope="module")
def controlled(tmp_path_factory):
    """A narrow model with a ControlNet, whose own size is 48."""
    path = tmp_path_factory.mktemp("controlled")
    reference = tiny.make_reference(transformer={"dim": 96, "axes_dims": [8, 12, 12], "n_layers": 6})
    reference.save_pretrained(path / "model")
    index = path / "model/model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_default_size": 48}))
    net, file = control_net("2.1", path / "union", dim=96)
    return SimpleNamespace(reference=reference, net=net, spec=ModelSpec(model=path / "model", control_net=file))


@pytest.fixture(scope="module")
def engine(controlled):
    return Engine.open(replace(controlled.spec, device="cpu"))


def test_every_setting_takes_part_in_the_pairs():
    plain = {name for name, each in Request.settings().items() if each.kind.is_plain}
    assert plain - {"prompt", "seed"} == SETTINGS.keys()


@pytest.mark.parametrize("first", SETTINGS)
def test_in_pairs_each_setting_changes_the_picture_or_says_that_it_cannot_and_the_record_redraws_it(engine, first):
    rng = random.Random(first)
    for second in rng.sample(sorted(SETTINGS.keys() - {first}), PARTNERS):
        pair = {name: rng.choice(SETTINGS[name][0]) for name in (first, second)}
        base = {"prompt": "a cat", "seed": 1, "steps": 3, "width": 32, "height": 32}
        base |= SETTINGS[second][1] | SETTINGS[first][1]
        try:
            both = engine.generate(Request(**base | pair))
        except InputError as error:
            assert any(f"`{name}`" in str(error) for name in base | pair), error
            continue
        pixels = both.to_tensor()
        for name in pair:
            try:
                without = engine.generate(Request(**base | pair | {name: None}))
            except InputError:
                continue
            if getattr(without.request, name) == pair[name]:  # That is its default here.
                continue
            is_same = torch.equal(without.to_tensor(), pixels)
            says_so = any(notice.startswith(f"`{name}`") for notice in both.request.notices)
            assert is_same == says_so or (is_same and not both.request.total_steps), (name, base, pair)
        again = request_of(json.loads(json.dumps(both.record))).overridden(Request(**base).images)
        assert torch.equal(engine.generate(again).to_tensor(), pixels), (base, pair)


def test_the_hires_pass_has_its_own_steps_sampler_and_scheduler_in_every_front_end(zimage):
    own = {
        "hires": 1.5,
        "hires_strength": 0.4,
        "hires_steps": 3,
        "hires_sampler": "dpmpp_2m",
        "hires_scheduler": "beta",
    }
    pipe = serving.demo()
    first, second = pipe.engine.prepare(Request(**own)).passes
    assert (first.sampler, first.steps, second.sampler) == ("euler", 8, "dpmpp_2m")
    assert list(second.sigmas) == scheduled_sigmas("beta", 7, 3)[-4:]

    generate = ["generate", "--model", "demo", "--device", "cpu", "-W", 32, "-H", 32, "--seed", 1]
    flags = [part for name, value in own.items() for part in (f"--{name.replace('_', '-')}", value)]
    zimage(*generate, "-p", "a red circle", *flags, "-o", "flags.png")
    expected = Path("flags.png").read_bytes()
    assert (
        "Hires steps: 3, Hires sampler: DPM++ 2M, Hires schedule type: Beta"
        in Image.open("flags.png").text["parameters"]
    )
    assert Path(zimage("generate", "--from", "flags.png", "--device", "cpu").out.strip()).read_bytes() == expected
    Path("a.jsonl").write_text(json.dumps(own | {"prompt": "a red circle"}))
    assert Path(zimage(*generate, "--prompts", "a.jsonl", "-o", "out").out.strip()).read_bytes() == expected
    assert np.array_equal(pipe("a red circle", 32, 32, generator=seeded(1), **own).images[0], Image.open("flags.png"))
    with serving.in_process(serving.demo) as server:
        body = {"prompt": "a red circle", "width": 32, "height": 32, "seed": 1}
        openai = server.http.post("/v1/images/generations", json=body | own).json()["data"][0]["b64_json"]
        body |= {"enable_hr": True, "hr_scale": 1.5, "denoising_strength": 0.4, "hr_second_pass_steps": 3}
        body |= {"hr_sampler_name": "DPM++ 2M", "hr_scheduler": "Beta"}
        [automatic1111] = server.http.post("/sdapi/v1/txt2img", json=body).json()["images"]
    assert base64.b64decode(openai) == base64.b64decode(automatic1111) == expected


def test_only_the_enlargement_is_tiled():
    pipe, settings = serving.demo(), {"prompt": "a red circle", "seed": 1, "steps": 2, "hires": 2, "hires_strength": 0}
    assert np.array_equal(tiny.draw(pipe, **settings, hires_tile=64), tiny.draw(pipe, **settings))


def test_a_photo_too_large_for_the_model_is_redrawn_in_tiles_too(engine):
    def tiles(width):
        request = Request(init_image=from_python("init_image", photo(width, 96)), strength=0.5, hires=2, hires_tile=64)
        return [each.tile for each in engine.prepare(request).passes]

    assert (tiles(96), tiles(112)) == ([0, 64], [64, 64])


def test_every_picture_of_a_call_has_the_size_that_was_asked_for(pipe):
    pictures = paint(pipe, ["a", "b"], width=100, height=70, num_inference_steps=1, output_type="pil")
    assert [picture.size for picture in pictures] == [(100, 70)] * 2


def test_the_variations_of_an_enlarged_photo_differ(engine):
    request = Request(prompt="a cat", seed=1, init_image=PHOTO, hires=1.5, variation=0.5, steps=2)
    assert len({each.to_pil().tobytes() for each in engine.generate_many(map(request.nth, range(3)))}) == 3


def test_each_pass_is_cached_by_its_own_steps(engine):
    def cached(**settings):
        return [each.cached for each in engine.prepare(Request(cache=True, hires=2, **settings)).passes]

    assert cached(steps=14) == [True, False]
    assert cached(steps=50, init_image=PHOTO) == [False, True]
    with pytest.raises(InputError, match="this one has 5"):
        cached(steps=14, init_image=PHOTO)
    with pytest.raises(InputError, match="adds noise"):
        cached(steps=50, sampler="euler_ancestral")


@pytest.mark.parametrize("output_type", ["np", "latent"])
def test_an_interruption_before_the_hires_pass_gives_the_finished_first_picture(pipe, output_type):
    def stop(pipe, step, timestep, tensors):
        pipe._interrupt = step == 2

    stopped = paint(pipe, hires=2, callback_on_step_end=stop, output_type=output_type)
    assert np.array_equal(stopped, paint(pipe, output_type=output_type))


def test_the_record_repeats_a_picture_that_was_drawn_again_after_an_overflow(folder, fused_fp16, zimage, monkeypatch):
    forward, overflows = DiT.__call__, iter([False, True])
    monkeypatch.setattr(DiT, "__call__", lambda *inputs: forward(*inputs) * (torch.inf if next(overflows, 0) else 1))
    pipe = ZImagePipeline.from_pretrained(folder, dtype=torch.float16).to("cpu")
    [picture] = paint(pipe, sampler="euler_ancestral", output_type="pil")
    assert json.loads(picture.info["zimage"])["activations"] == "float32"
    save_picture(picture, "first.png")
    zimage("generate", "--from", "first.png", "--model", folder, "--device", "cpu", "-o", "again.png")
    assert Path("again.png").read_bytes() == Path("first.png").read_bytes()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sigmas_that_round_to_one_number_are_one_step(pipe, sampler):
    close, plain = (paint(pipe, sigmas=each, sampler=sampler) for each in ([1, 0.99999999, 0.5], [1, 0.5]))
    assert np.array_equal(close, plain)
    with pytest.raises(InputError, match="too small to make a step"):
        paint(pipe, sigmas=[1e-60], sampler=sampler)


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        (["--cfg-truncation", 0.5], "--cfg-truncation has no effect without --cfg-scale above 1."),
        (["--sigmas", "1,0.5", "--sweep", "steps=1,2"], "--sigmas has no effect, since --sweep steps takes its place."),
        (["--steps", 1, "--flow-shift", 5], "--flow-shift has no effect here"),
    ],
)
def test_the_command_says_what_has_no_effect(zimage, flags, line):
    run = zimage("generate", "--model", "demo", "-p", "a red circle", "-W", 16, "-H", 16, *flags)
    assert (run.code, run.err.count("no effect"), line in run.err) == (0, 1, True)


def test_the_server_says_what_has_no_effect_and_its_limits_read_the_passes():
    with serving.in_process(serving.demo) as server:

        def post(**fields):
            return server.http.post("/v1/images/generations", json={"prompt": "a", "size": "16x16"} | fields).json()

        [notice] = post(steps=1, cfg_truncation=0.5)["data"][0]["notices"]
        assert notice == "cfg_truncation has no effect without guidance_scale above 0."
        assert "limit of 100" in post(sigmas=np.linspace(1, 0.001, 1000).tolist())["error"]["message"]
        assert "4096 a side" in post(size="1024x16", hires=8)["error"]["message"]
        assert "1,849 tiles" in post(size="256x256", hires=8, hires_tile=64)["error"]["message"]


def test_each_tile_follows_its_own_part_of_the_control_image(engine, monkeypatch):
    seen, start = [], ControlNet.start
    monkeypatch.setattr(ControlNet, "start", lambda *inputs: seen.append(inputs[2]) or start(*inputs))
    edges = from_python("control_image", photo(112, 64, 1))
    settings = {"init_image": from_python("init_image", photo(112, 64)), "control_image": edges, "hires": 1, "steps": 1}
    for tile in (0, 64):
        engine.generate(Request(**settings, hires_tile=tile))
    whole, left, right = seen
    assert torch.equal(left, whole.view(4, 7, -1)[:, :4].flatten(0, 1))
    assert torch.equal(right, whole.view(4, 7, -1)[:, 3:].flatten(0, 1))


def test_a_control_net_inpaints_with_no_control_image(controlled, zimage):
    """Its authors then give it zeros in the place of the control image's latent."""
    reference, net, spec = controlled.reference, controlled.net, controlled.spec
    image, mask = photo(96, 64), box_mask((96, 64), (0, 0, 48, 32))
    settings = {"width": 96, "height": 64, "image": image, "mask_image": mask}

    def without_control_image(module, inputs):
        inputs[3][:, :16] = 0

    theirs = diffusers.ZImageControlNetInpaintPipeline(**reference.components, controlnet=net)
    with as_its_authors(net, reference.transformer, 0.75), net.register_forward_pre_hook(without_control_image):
        expected = paint(theirs, control_image=image, **settings)[0]
    pipe = ZImageControlNetInpaintPipeline.from_pretrained(spec.model, controlnet=spec.control_net).to("cpu")
    assert psnr(paint(pipe, **settings)[0][:32, :48], expected[:32, :48]) > 80

    image.save("photo.png")
    mask.save("mask.png")
    files = ["--model", spec.model, "--control-net", spec.control_net, "-i", "photo.png", "--mask", "mask.png"]
    zimage("generate", *files, "-p", "a lovely cat", "-W", 96, "--steps", 3, "-s", 0, "--device", "cpu", "-o", "a.png")
    assert np.array_equal(Image.open("a.png"), paint(pipe, **settings, output_type="pil")[0])
    zimage("generate", *files, "--from", "a.png", "--device", "cpu", "-o", "b.png")
    assert Path("b.png").read_bytes() == Path("a.png").read_bytes()
