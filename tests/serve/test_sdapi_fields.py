"""Each field of /sdapi/v1 changes the pixels, or is refused, or is known to change nothing."""

import base64
import functools
import io
import json

import pytest
import serving
import tiny
import torch
import webuiapi
from PIL import Image
from serving import png

from zimage.pictures.reading import from_python
from zimage.sampling.samplers import SAMPLERS
from zimage.serve.sdapi.fields import FIELDS, OPTIONS, Honoured, NoEffect, When
from zimage.serve.sdapi.translation import SAMPLERS_THAT_ADD_NOISE


def encoded(picture):
    return base64.b64encode(png(picture)).decode()


PHOTO, MASK = tiny.photo(96, 32), tiny.box_mask((96, 32), (8, 8, 24, 24))
STROKES = Image.merge("LA", [Image.new("L", MASK.size), MASK])
PLAIN = {"prompt": "a red circle", "seed": 1, "steps": 3, "cfg_scale": 1, "width": 32, "height": 16}
EDIT = PLAIN | {"init_images": [encoded(PHOTO)], "denoising_strength": 0.5}
BODIES = {
    When.ALWAYS: PLAIN,
    When.TXT2IMG: PLAIN,
    When.HIRES: PLAIN | {"enable_hr": True, "hr_scale": 1.5},
    When.IMG2IMG: EDIT,
    When.MASK: EDIT | {"mask": encoded(STROKES)},
    When.FRESH_NOISE: PLAIN | {"sampler_name": "Euler a"},
}
# For each field that is honoured: another value, and what it needs beside it.
CHANGES = {
    "prompt": ("a blue square", {}),
    "negative_prompt": ("red", {"cfg_scale": 2}),
    "nag": (3, {"negative_prompt": "red"}),
    "width": (48, {}),
    "height": (32, {}),
    "steps": (2, {}),
    "cfg_scale": (2, {}),
    "seed": (2, {}),
    "batch_size": (2, {}),
    "n_iter": (2, {}),
    "distilled_cfg_scale": (9, {}),
    "sampler_name": ("Heun", {}),
    "sampler_index": ("ER SDE", {}),
    "scheduler": ("normal", {}),
    "subseed_strength": (0.5, {}),
    "subseed": (5, {"subseed_strength": 0.5, "subseed": 4}),
    "lora": ([{"path": "film.safetensors", "multiplier": 0.8, "is_high_noise": False}], {}),
    "denoising_strength": (0.2, EDIT),
    "enable_hr": (True, {}),
    "hr_scale": (2, {}),
    "hr_second_pass_steps": (1, {}),
    "hr_sampler_name": ("Heun", {}),
    "hr_scheduler": ("Beta", {}),
    "init_images": ([encoded(tiny.photo(96, 32, 1))], EDIT),
    "mask": (encoded(MASK), EDIT),
    "resize_mode": (1, {"height": 32}),
    "mask_marks": ("clear", {}),
    "mask_blur": (0, {"inpaint_full_res": False}),
    "inpainting_fill": (1, {}),
    "inpaint_full_res": (False, {}),
    "inpaint_full_res_padding": (8, {}),
}
# These are honoured with one value only, or hold other fields.
TESTED_APART = {"hr_upscaler", "override_settings"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    width = json.loads((tiny.ROOT / "models/demo/transformer/config.json").read_text())["dim"]
    factors = {"layers.0.attention.to_out.0": (torch.ones(1, width), torch.full((width, 1), 0.1))}
    tiny.save(folder / "film.safetensors", tiny.spelled(factors))
    with serving.in_process(serving.demo, lora_dir=folder) as server:
        yield server


def post(server, body):
    return server.http.post(f"/sdapi/v1/{'img2img' if body.get('init_images') else 'txt2img'}", json=body)


def draw(server, body):
    """Returns the pictures' pixels, and the `info`."""
    reply = post(server, body)
    assert reply.is_success, reply.text
    pictures = [Image.open(io.BytesIO(base64.b64decode(each))) for each in reply.json()["images"]]
    return [picture.tobytes() for picture in pictures], json.loads(reply.json()["info"])


@pytest.fixture(scope="module")
def usual(server):
    return functools.cache(lambda when: draw(server, BODIES[when])[0])


def refusal(server, body):
    reply = post(server, body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def test_the_table_has_every_field_of_webuiapi(server, monkeypatch):
    api, sent = webuiapi.WebUIApi(baseurl=f"{server.url}/sdapi/v1"), set()
    monkeypatch.setattr(api, "post_and_get_api_result", lambda url, body, _: sent.update(body))
    api.txt2img()
    api.img2img([PHOTO], mask_image=MASK)
    assert len(sent) > 50
    assert sent <= FIELDS.keys()


def test_each_honoured_field_changes_the_pixels(server, usual):
    assert CHANGES.keys() | TESTED_APART == {name for name, rule in FIELDS.items() if isinstance(rule, Honoured)}
    for name, (value, needed) in CHANGES.items():
        body = BODIES[FIELDS[name].when] | needed
        before = draw(server, body)[0] if needed else usual(FIELDS[name].when)
        assert draw(server, body | {name: value})[0] != before, name


@pytest.mark.parametrize("table", [FIELDS, OPTIONS], ids=["fields", "options"])
def test_every_other_field_is_refused_by_name_or_changes_nothing(server, usual, table):
    def with_entries(body, entries):
        return body | (entries if table is FIELDS else {"override_settings": entries})

    for name, rule in [*table.items(), ("unheard_of", None)]:
        if not isinstance(rule, Honoured | NoEffect):
            error = refusal(server, with_entries(BODIES[rule.when if rule else When.ALWAYS], {name: 0.5}))
            assert (error["param"], name in error["message"]) == (name, True)
    without_effect = {name: 0.5 for name, rule in table.items() if isinstance(rule, NoEffect)}
    neutral = {name: rule.values[-1] for name, rule in table.items() if getattr(rule, "values", ())}
    for when, body in BODIES.items():
        assert draw(server, with_entries(body, without_effect | neutral))[0] == usual(when)
    elsewhere = {name: 0.5 for name, rule in table.items() if rule.when not in (When.ALWAYS, When.TXT2IMG)}
    assert draw(server, with_entries(PLAIN, elsewhere))[0] == usual(When.ALWAYS)


@pytest.mark.parametrize(
    ("when", "fields"),
    [
        (When.HIRES, {"hr_upscaler": "R-ESRGAN 4x+"}),
        (When.HIRES, {"hr_upscaler": "Latent (bicubic)"}),
        (When.HIRES, {"hr_sampler_name": "UniPC"}),
        (When.HIRES, {"hr_scale": 0.5}),
        (When.IMG2IMG, {"resize_mode": 2}),
        (When.IMG2IMG, {"denoising_strength": 2}),
        (When.MASK, {"inpainting_fill": 2}),
        (When.MASK, {"mask": "!"}),
        (When.ALWAYS, {"mask": encoded(MASK)}),
        (When.ALWAYS, {"scheduler": "Karras"}),
        (When.ALWAYS, {"lora": [{"path": "absent"}]}),
        (When.ALWAYS, {"lora": [{"path": "film", "is_high_noise": True}]}),
        (When.ALWAYS, {"lora": "film"}),
        (When.ALWAYS, {"distilled_cfg_scale": 500}),
        (When.ALWAYS, {"batch_size": 4, "n_iter": 4}),
        (When.ALWAYS, {"override_settings": []}),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused_under_their_name_for_it(server, when, fields):
    assert next(iter(fields)) in refusal(server, BODIES[when] | fields)["message"]


def test_another_model_is_refused_and_the_options_can_be_sent_back(server):
    other = {"sd_model_checkpoint": "sd_xl_base_1.0.safetensors [31e35c80fc]"}
    assert "the only model is demo" in refusal(server, PLAIN | {"override_settings": other})["message"]
    for options, status in [
        (server.http.get("/sdapi/v1/options").json(), 200),
        ({"sd_model_checkpoint": "demo.safetensors [0123456789]"}, 200),
        (other, 400),
        ({"eta_noise_seed_delta": 31337}, 400),
        ({"unheard_of": 1}, 400),
        ([], 400),
    ]:
        assert server.http.post("/sdapi/v1/options", json=options).status_code == status, options


def test_img2img_has_automatic1111s_defaults(server):
    body = {name: value for name, value in EDIT.items() if name != "denoising_strength"} | {"steps": 8}
    ours = {"prompt": "a red circle", "seed": 1, "width": 32, "height": 16, "strength": 7 / 8}
    ours["init_image"] = from_python("init_image", PHOTO)
    pipe = serving.demo()
    assert draw(server, body)[0] == [tiny.draw(pipe, **ours, image_fit="stretch").tobytes()]
    ours |= {"mask": from_python("mask", MASK), "only_masked": True, "mask_padding": 0}
    expected = tiny.draw(pipe, **ours, mask_blur=10, mask_fill="surroundings")
    for mask in (MASK, STROKES):
        assert draw(server, body | {"mask": encoded(mask)})[0] == [expected.tobytes()]


def test_info_says_what_was_used_and_where_forge_differs(server):
    body = BODIES[When.HIRES] | {"scheduler": "Automatic", "distilled_cfg_scale": 5, "negative_prompt": "blurry"}
    pixels, info = draw(server, body | {"hr_upscaler": "Latent"})
    assert pixels == draw(server, body | {"hr_upscaler": "Lanczos", "scheduler": "Discrete"})[0]
    used = {"scheduler": "Discrete", "distilled_cfg_scale": 5, "hr_upscaler": "Lanczos", "denoising_strength": 0.75}
    assert ({name: info[name] for name in used}, info["zimage"]["hires_steps"]) == (used, 3)
    differs, idle = info["comments"].splitlines()
    assert all(word in differs for word in ("Forge", "Automatic schedule", "Latent upscaler"))
    assert idle == "negative_prompt has no effect without cfg_scale above 1. On Turbo, use nag."
    assert draw(server, PLAIN | {"override_settings": {"randn_source": "CPU"}})[1]["comments"] == ""
    assert {name for name, each in SAMPLERS.items() if each.adds_noise} == set(SAMPLERS_THAT_ADD_NOISE)


def test_sillytaverns_default_body_draws_with_turbos_own_settings(server):
    body = {
        "url": server.url,
        "auth": "",
        "prompt": "a red circle",
        "negative_prompt": "lowres",
        "seed": 1,
        "sampler_name": "DDIM",
        "scheduler": "normal",
        "steps": 20,
        "cfg_scale": 7,
        "width": 16,
        "height": 16,
        "restore_faces": False,
        "enable_hr": False,
        "hr_upscaler": "Latent",
        "hr_scale": 1,
        "clip_skip": 1,
        "hr_additional_modules": [],
        "denoising_strength": 0.7,
        "hr_second_pass_steps": 0,
        "override_settings": {"CLIP_stop_at_last_layers": 1},
        "override_settings_restore_afterwards": True,
        "save_images": True,
        "send_images": True,
        "do_not_save_grid": False,
        "do_not_save_samples": False,
    }
    _, info = draw(server, body)
    assert (info["steps"], info["sampler_name"], info["scheduler"]) == (8, "Euler", "Even")
    assert "in the place of steps, cfg_scale, sampler_name, scheduler, negative_prompt." in info["comments"]
    _, info = draw(server, body | {"cfg_scale": 1, "steps": 2})
    assert (info["steps"], info["scheduler"]) == (2, "Normal")


def test_every_listed_sampler_scheduler_and_lora_can_be_asked_for(server):
    lists = {name: server.http.get(f"/sdapi/v1/{name}").json() for name in ("samplers", "schedulers", "loras")}
    asked = [{"sampler_name": each["name"]} for each in lists["samplers"]]
    asked += [{"scheduler": each[key]} for each in lists["schedulers"] for key in ("name", "label")]
    asked += [{"lora": [{"path": each["path"]}]} for each in lists["loras"]]
    assert [fields for fields in asked if not post(server, PLAIN | {"steps": 1} | fields).is_success] == []


def test_options_is_a_ping(server):
    for path, allowed in (("/v1/images/generations", "POST"), ("/sdapi/v1/txt2img", "POST")):
        reply = server.http.options(path)
        assert (reply.status_code, reply.headers["allow"]) == (204, allowed)
    assert server.http.options("/absent").status_code == 404


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hr_second_pass_steps": 101}, "limit of 100"),
        ({"width": 2048, "height": 2048}, "pixels"),
        ({"width": 1024, "hr_scale": 8}, "4096 a side"),
    ],
)
def test_the_limits_hold_for_the_hires_pass(server, fields, message):
    assert message in refusal(server, BODIES[When.HIRES] | fields)["message"]
