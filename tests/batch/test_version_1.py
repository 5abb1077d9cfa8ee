"""The files in version_1/ were written in format version 1, as commit 0d2cf38 has it, from the demo model."""

import shutil
from pathlib import Path

import pytest
from tiny import difference

from zimage.pictures.metadata import read_metadata, request_of
from zimage.request.lora_tags import with_tagged_loras
from zimage.request.request import Request

OLD = Path(__file__).with_name("version_1")
PHOTO = ["-i", OLD / "photo.png"]


@pytest.mark.parametrize(
    ("name", "flags", "unmigrated"),
    [
        ("edit.png", PHOTO, ["--strength", 0.55]),
        ("masked.png", [*PHOTO, "--mask", OLD / "mask.png"], ["--mask-fit", "cover"]),
        ("layered.png", [*PHOTO, "--mask", OLD / "layer.png"], ["--mask-marks", "opaque"]),
        ("hires.png", [], ["--hires-strength", 0.35]),
    ],
)
def test_a_picture_is_drawn_again_as_it_was(zimage, name, flags, unmigrated):
    run = zimage("generate", "--from", OLD / name, "--device", "cpu", *flags, "-o", "again.png")
    assert "differ" not in run.err
    assert difference("again.png", OLD / name) <= 1  # Another CPU may round otherwise.
    zimage("generate", "--from", OLD / name, "--device", "cpu", *flags, *unmigrated, "-o", "other.png")
    assert difference("other.png", OLD / name) > 1
    zimage("generate", "--from", "again.png", "--device", "cpu", *flags, "-o", "thrice.png")
    assert Path("thrice.png").read_bytes() == Path("again.png").read_bytes()


def test_a_batch_resumes(zimage):
    shutil.copytree(OLD / "batch", "out")
    next(Path("out").glob("00002-*")).unlink()
    generate = ["generate", "--model", "demo", "--device", "cpu", "--steps", 4, "--prompts", OLD / "prompts.csv"]
    run = zimage(*generate, *PHOTO, "-o", "out")
    assert "1 of 3 pictures" in run.err
    assert run.out.startswith("out/00002-a-blue-square-")
    assert "0 of 3 pictures" in zimage(*generate, *PHOTO, "-o", "out").err


def resume(zimage, name, *flags):
    return zimage(
        "generate", "--model", "demo", "--device", "cpu", "--steps", 2, "--prompts", OLD / name, *flags, "-o", "out"
    )


def test_a_batch_with_a_mask_on_a_clear_layer_resumes(zimage):
    shutil.copytree(OLD / "layered", "out")
    flags = [*PHOTO, "--mask", OLD / "layer.png", "--mask-fit", "nearest"]
    assert "0 of 2 pictures" in resume(zimage, "two.txt", *flags).err
    [lost] = Path("out").glob("00002-*")
    lost.unlink()
    assert difference(resume(zimage, "two.txt", *flags).out.strip(), OLD / "layered" / lost.name) <= 1
    assert "0 of 2 pictures" in resume(zimage, "two.txt", *flags).err


@pytest.mark.parametrize("as_before", [[], ["-W", 368, "-H", 32, "--strength", 1, "--hires-strength", 0.5]])
def test_a_batch_of_enlarged_photos_resumes(zimage, as_before):
    shutil.copytree(OLD / "enlarged", "out")
    flags = ["-i", OLD / "wide.png", "--hires", 1.25, "--no-metadata", *as_before]
    assert "0 of 2 pictures" in resume(zimage, "two.txt", *flags).err
    next(Path("out").glob("00002-*")).unlink()
    assert "1 of 2 pictures" in resume(zimage, "two.txt", *flags).err
    assert "2 of 2 pictures" in resume(zimage, "two.txt", *flags, "--hires", 1.5).err


@pytest.mark.parametrize(("name", "deleted"), [("headed", ["00001", "00003"]), ("tagged", ["00002"])])
def test_a_text_file_is_read_as_it_was_then(zimage, name, deleted):
    """The first line of headed.txt is `prompt`, which was drawn too. tagged.txt has a LoRA's tag."""
    shutil.copytree(OLD / name, "out")
    for number in deleted:
        next(Path("out").glob(f"{number}-*")).unlink()
    [drawn] = resume(zimage, f"{name}.txt", "-W", 32, "-H", 32).out.split()
    assert Path(drawn).name.startswith(deleted[-1])
    assert difference(drawn, next(OLD.glob(f"{name}/{deleted[-1]}-*"))) <= 1
    again = resume(zimage, f"{name}.txt", "-W", 32, "-H", 32)
    assert (again.code, again.out) == (0, "")


def test_a_new_batch_still_refuses_a_tag_with_no_lora(zimage):
    assert "line 1: prompt has '<lora:film:0.8>'" in resume(zimage, "tagged.txt", "-W", 32, "-H", 32).err


def test_a_picture_with_a_tag_as_words_is_drawn_again(zimage):
    [old] = OLD.glob("tagged/00001-*")
    Path("models/loras").mkdir(parents=True)
    Path("models/loras/film.safetensors").write_bytes(b"never read")
    generate = ["generate", "--device", "cpu", "--from"]
    zimage(*generate, old, "-o", "again.png")
    assert difference("again.png", old) <= 1
    zimage(*generate, "again.png", "--models-dir", "models", "-o", "thrice.png")
    assert Path("thrice.png").read_bytes() == Path("again.png").read_bytes()
    assert zimage(*generate, old, "--models-dir", "models", "--sweep", "steps=1,2").code == 0
    assert "would be drawn as words" in zimage(*generate, old, "-p", "a cat <lora:ink:1>").err


def test_tags_stay_words_in_another_process():
    [old] = OLD.glob("tagged/00001-*")
    request = Request.from_json(request_of(read_metadata(old).record).to_json())
    request.check()
    assert with_tagged_loras(request, Path).prompt == "a red circle <lora:film:0.8>"
