"""The config file and ZIMAGE_* variables, for a picture's settings and for the server."""

from pathlib import Path

import pytest
import tiny
from typer.main import get_command

from zimage.cli import defaults
from zimage.cli.app import make_app
from zimage.pictures.metadata import peek_any_record
from zimage.request.model import ModelSpec

QUICK = ["generate", "--model", "demo", "--device", "cpu", "--steps", 1]
SMALL = [*QUICK, "-W", 16, "-H", 16]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "config_file", lambda: tmp_path / "config.toml")
    return tmp_path / "config.toml"


def test_a_row_beats_a_flag_which_beats_a_variable_which_beats_the_file(plan, config, monkeypatch):
    config.write_text("steps = 1\nSampler = 'Euler a'\ncfg-scale = 2\nflow_shift = 2\nseed = 7\nlora = ['a.sft:0.5']")
    config.with_name("a.sft").touch()
    for name in ("STEPS", "CFG_SCALE", "FLOW_SHIFT"):
        monkeypatch.setenv(f"ZIMAGE_{name}", "3")
    Path("a.csv").write_text("prompt,steps\na,5")
    [row] = plan("--prompts", "a.csv", "--steps", 4, "--flow-shift", 4)
    loras = [{"file": str(config.with_name("a.sft")), "strength": 0.5}]
    assert (row["seed"], row["settings"]) == (
        7,
        {"steps": 5, "shift": 4, "guidance": 2, "sampler": "euler_ancestral", "loras": loras},
    )
    [picture] = plan("-p", "a", "--seed", -1, "--lora", "none", "--without", "sampler", "--without", "cfg-scale")
    assert (picture["seed"] != 7, picture["settings"]) == (True, {"steps": 3, "shift": 3})


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("hires_steps = 3\nstrength = 0.5", [], {}),
        ("hires_steps = 3\nhires = 2", [], {"hires", "hires_steps"}),
        ("hires = 2\nsteps = 3", ["--hires-steps", 3], {"hires", "hires_steps", "steps"}),
        ("steps = 3\nscheduler = 'beta'", ["--sigmas", "1,0.5"], {"sigmas"}),
        ("sigmas = [1, 0.5]", [], {"sigmas"}),
        ("aspect = '16:9'", [], {"aspect"}),
        ("aspect = '16:9'", ["--without", "aspect"], {}),
        ("aspect = '16:9'", ["-W", 32, "-H", 32], {"width", "height"}),
        ("aspect = '16:9'", ["-i", "a.png", "--mask", "a.png"], {"init_image", "mask"}),
        ("sigmas = [1, 0.5]", ["--sweep", "steps=2"], {"steps"}),
        ("width = 64\nprogressive = true\nstrength = 0.5", ["-i", "a.png"], {"init_image", "strength"}),
        ("hires = 2\ncontrol_strength = 1", ["-i", "a.png", "--mask", "a.png"], {"init_image", "mask"}),
    ],
)
def test_a_default_is_used_only_where_it_fits(plan, config, text, flags, expected):
    tiny.box_mask((32, 32), (0, 0, 9, 9)).save("a.png")
    config.write_text(text)
    assert plan("-p", "a", *flags)[0]["settings"].keys() == set(expected)


def test_a_default_aspect_shapes_new_pictures_and_not_photos(zimage, config):
    tiny.box_mask((32, 48), (0, 0, 9, 9)).save("a.png")
    Path("a.csv").write_text("prompt,width,image,filename\na,64,,new\na,32,a.png,edit")
    config.write_text("aspect = '2:1'")
    assert zimage(*QUICK, "--prompts", "a.csv", "-o", "out").code == 0
    assert [peek_any_record(Path(f"out/{name}.png"))["height"] for name in ("new", "edit")] == [32, 48]


def test_defaults_neither_nag_nor_change_a_picture_that_is_drawn_again(zimage, config):
    zimage(*SMALL, "-p", "a", "-o", "a.png")
    config.write_text("negative_prompt = 'blur'\nsampler = 'heun'\nformat = 'webp'\nno_metadata = true")
    run = zimage(*SMALL, "-p", "a", "--seed", 1, "--steps", 2)
    assert (run.out, "no effect" in run.err, peek_any_record(Path("zimage-1.webp"))) == ("zimage-1.webp\n", False, None)
    config.write_text("sampler = 'heun'")
    zimage("generate", "--from", "a.png", "--device", "cpu", "-o", "b.png")
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()


@pytest.mark.parametrize(
    ("text", "variables", "status", "message"),
    [
        ("samplr = 'euler'", {}, 2, "'samplr', which is no default; the nearest is sampler"),
        ("guidance_scale = 1", {}, 2, "the nearest is cfg_scale (where 1 is off)"),
        ("prompt = 'a'", {}, 2, "'prompt', which is no default"),
        ("[serve]\nport = 1", {}, 2, "the section 'serve'"),
        ("steps = [1]", {}, 2, "a list"),
        ("", {"ZIMAGE_ASPECT": "wide"}, 2, "aspect in ZIMAGE_ASPECT 'wide' is not a shape"),
        ("steps = 0", {}, 2, "config.toml 0 is not from 1"),
        ("", {"ZIMAGE_SAMPLER": "eular"}, 2, "sampler in ZIMAGE_SAMPLER 'eular'"),
        ("", {"ZIMAGE_STPES": "2"}, 2, "very like ZIMAGE_STEPS"),
        ("", {"ZIMAGE_HOME": "mine", "ZIMAGE_PORT": "tcp://"}, 0, "ZIMAGE_HOME means nothing"),
    ],
)
def test_a_mistyped_default_is_named(zimage, config, monkeypatch, text, variables, status, message):
    config.write_text(text)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run = zimage(*QUICK, "-p", "a", "--dry-run")
    assert (run.code, message in run.err) == (status, True), run.err


def test_the_servers_flags_have_defaults(zimage, config, monkeypatch):
    serve = get_command(make_app()).commands["serve"]
    assert {each.name for each in serve.params} - ModelSpec.settings().keys() == set(defaults.SERVER_FLAGS)
    config.write_text(
        "port = 1\nqueue = 2\ngallery = 'kept'\nallow_origin = ['http://a', 'http://b']\nray_address = 'auto'"
    )
    for name, value in {"QUEUE": "3", "NO_METADATA": "true", "API_KEY": "secret", "REPLICAS": ""}.items():
        monkeypatch.setenv(f"ZIMAGE_{name}", value)
    values = serve.make_context("serve", ["--port", "4"]).params
    assert [values[name] for name in ("port", "queue", "no_metadata", "api_key", "ray_address")] == [
        4,
        3,
        True,
        "secret",
        None,
    ]
    assert (Path(values["gallery"]), list(values["allow_origin"])) == (
        config.with_name("kept"),
        ["http://a", "http://b"],
    )
    assert serve.make_context("serve", ["--replicas", "2"]).params["ray_address"] == "auto"
    assert "secret" not in zimage("info", "--device", "cpu").out + zimage("serve", "--help").out
    monkeypatch.setenv("ZIMAGE_PORT", "many")
    assert "port in ZIMAGE_PORT" in zimage("serve", "--model", "demo").err
