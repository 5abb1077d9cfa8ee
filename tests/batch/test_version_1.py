"""The files in version_1/ were written by the release that had format version 1, from the demo model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

OLD = Path(__file__).with_name("version_1")
PHOTO = ["-i", OLD / "photo.png"]


def difference(*paths):
    a, b = (np.asarray(Image.open(path), int) for path in paths)
    return np.abs(a - b).max()


@pytest.mark.parametrize(
    ("name", "flags", "unmigrated"),
    [
        ("edit.png", PHOTO, ["--strength", 0.55]),
        ("masked.png", [*PHOTO, "--mask", OLD / "mask.png"], ["--mask-fit", "cover"]),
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
