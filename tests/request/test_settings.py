"""One declaration serves every front end."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from typer.main import get_command

from zimage import ZImagePipeline
from zimage.cli.app import make_app
from zimage.errors import InputError
from zimage.pictures.reading import decode_images, from_python
from zimage.request.dialects import FIELDS, Dialect
from zimage.request.inputs import InputImage, InputLora
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.serve.bodies import ImagesBody


@pytest.mark.parametrize("setting", Request.settings().values(), ids=lambda setting: setting.name)
def test_each_front_end_has_each_setting(setting):
    flags = {flag for option in get_command(make_app()).commands["generate"].params for flag in option.opts}
    assert setting.as_flag.name in flags
    if setting.kind.is_plain:
        assert {setting.as_field.name, setting.argument} <= FIELDS.keys() & ImagesBody.model_fields.keys()
    if setting.name not in ("seed", "loras"):
        assert setting.argument in inspect.signature(ZImagePipeline.__call__).parameters


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        (Dialect.FLAGS, "--init-image, --cfg-scale above 1, --flow-shift, --quant int8, `other`"),
        (Dialect.COLUMNS, "--init-image, cfg_scale above 1, flow_shift, --quant int8, `other`"),
        (Dialect.PYTHON, 'image, guidance_scale above 0, flow_shift, quant="int8", `other`'),
        (Dialect.API, "image, guidance_scale above 0, flow_shift, --quant int8, `other`"),
    ],
)
def test_a_setting_is_named_as_its_reader_spells_it(dialect, expected):
    assert dialect.respell("`init_image`, `guidance>0`, `shift`, `quant=int8`, `other`") == expected


def test_no_layer_under_the_command_names_a_settings_flag():
    flags = [setting.as_flag.name for setting in (Request.settings() | ModelSpec.settings()).values()]
    package = tiny.ROOT / "zimage"
    lower = [
        path
        for path in package.rglob("*.py")
        if "cli" not in path.relative_to(package).parts and path.name != "dialects.py"
    ]
    assert [(path.name, flag) for path in lower for flag in flags if flag in path.read_text("utf-8")] == []


def test_a_request_and_a_model_cross_as_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.photo(40, 24).save("photo.png")
    request = Request(
        prompt="猫",
        seed=2**63,
        sigmas=(1, 0.5),
        loras=(InputLora(tmp_path / "a", 0.5),),
        init_image=InputImage.from_file("photo.png"),
        mask=from_python("mask", tiny.box_mask((40, 24), (0, 0, 9, 9))),
    )
    arrived = Request.from_json(json.loads(json.dumps(request.to_json())))
    assert arrived == request
    for name, image in decode_images(request).images.items():
        assert np.array_equal(decode_images(arrived).images[name].image, image.image)
    spec = ModelSpec.from_json(json.loads(json.dumps(ModelSpec(model=".", vae=Path("ae.sft"), max_vram=8).to_json())))
    assert spec == ModelSpec(model=str(tmp_path), vae=tmp_path / "ae.sft", max_vram=8)


def test_a_resolved_request_has_every_value(pipe):
    resolved = pipe.engine.prepare(Request())
    assert Request.settings().keys() - resolved.given().keys() == {"init_image", "mask", "control_image"}


def test_every_bad_value_is_named_at_once():
    with pytest.raises(InputError, match=r"`width` 7 .*, and `strength` 2"):
        Request(width=7, strength=2)
