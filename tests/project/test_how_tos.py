"""The how-to pages' commands and programs run as they are written, with a tiny model in the published one's place."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
from PIL import Image
from serving import in_process
from tiny import ROOT, box_mask, control_net, spelled

from zimage import ZImagePipeline
from zimage.request.model import BASE_MODEL, DEFAULT_MODEL

DOCS = ROOT / "docs"
PAGES = [
    "loras",
    "guidance",
    "edits",
    "controlnet",
    "batches",
    "wildcards",
    "metadata",
    "notebooks",
    "small-cards",
    "quantization",
]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"))


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """The files that the pages speak of. The model is narrow, but has enough layers for a ControlNet."""
    path = tmp_path_factory.mktemp("belongings")
    reference = tiny.make_reference(transformer={"dim": 96, "axes_dims": [8, 12, 12], "n_layers": 6})
    reference.save_pretrained(path / "model")
    index = path / "model/model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_default_size": 64}))
    scheduler = shutil.copytree(path / "model", path / BASE_MODEL) / "scheduler/scheduler_config.json"
    scheduler.write_text(json.dumps(json.loads(scheduler.read_text()) | {"shift": 6.0}))
    for seed, name in enumerate(["film", "detail"]):
        tiny.save(path / f"{name}.safetensors", spelled(tiny.make_lora(reference, seed)))
    (path / "ComfyUI/models/loras").mkdir(parents=True)
    shutil.copy(path / "film.safetensors", path / "ComfyUI/models/loras")
    # A single file has no config.json, so its heads must be of the published size.
    fine_tune = tiny.make_reference(transformer={"dim": 128, "n_heads": 1, "n_kv_heads": 1})
    tiny.save(path / "my-fine-tune.safetensors", tiny.single_file_tensors(fine_tune)["diffusion_model"])
    control_net("2.1", path / "union.safetensors", dim=96)
    for name in ("photo.jpg", "edges.png"):
        tiny.photo(200, 150).save(path / name)
    for name in ("hat.png", "face.png"):
        box_mask((200, 150), (20, 20, 90, 70)).save(path / name)
    cut_out = tiny.photo(200, 150)
    cut_out.putalpha(box_mask((200, 150), (20, 20, 90, 70)).convert("L"))
    cut_out.save(path / "cut-out.png")
    (path / "prompts.txt").write_text("a cat\na dog\n")
    for name, table in zip(["prompts.csv", "products.csv"], blocks("batches", "csv"), strict=True):
        (path / name).write_text(table)
    (path / "wildcards").mkdir()
    (path / "wildcards/animals.txt").write_text("cat\ndog\n")
    (path / "photos").mkdir()
    shutil.copy(path / "photo.jpg", path / "photos")
    return path


@pytest.mark.parametrize("page", PAGES)
def test_a_page(page, belongings, zimage):
    for path in belongings.iterdir():
        Path(path.name).symlink_to(path)
    commands = [shlex.split(line)[1:] for block in blocks(page, "sh") for line in block.splitlines()]
    programs = blocks(page, "python")
    assert commands or programs
    for command in commands:
        if not {"inspect", "--model"} & set(command):
            command += "--model", "model"
        if "--quality" in command:  # It draws dozens of pictures, and most CPUs only emulate BF16.
            command += "--steps", "1", "-W", "16", "-H", "16", "--dtype", "float32"
        result = zimage(*command)
        assert result.code == 0, (command, result.err)
        assert result.out
    for program in programs:
        exec(program.replace(DEFAULT_MODEL, "model"), {"pipe": ZImagePipeline.from_pretrained("model")})


def test_the_examples_for_diffusers(belongings, monkeypatch):
    monkeypatch.chdir(belongings)
    names = {}
    for program in blocks("diffusers", "python"):
        on_a_cpu = program.replace('"cuda"', '"cpu"').replace("bfloat16", "float32")
        exec(on_a_cpu.replace(DEFAULT_MODEL, "model").replace('cat", ', 'cat", 32, 32, '), names)
    assert names["pipe"].transformer._zimage.transformer.quant == "int8"
    assert [each.shape for each in names["directions"]] == [(16, 8, 8), (16, 12, 8)]


def test_the_servers_example(zimage):
    with in_process(lambda: ZImagePipeline.from_pretrained("demo")) as server:
        exec(blocks("serving", "python")[0].replace("http://127.0.0.1:8000", server.url), {})
    assert Image.open("circle.png").size == (128, 128)
