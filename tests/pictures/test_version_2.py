"""The files in version_2/ were written by release 0.2.0, from the demo model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from zimage.pictures.metadata import read_metadata

OLD = Path(__file__).with_name("version_2")
PHOTO = ["-i", OLD / "photo.png"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("guided.png", []),
        ("quick.png", []),
        ("hires.png", []),
        ("enlarged.png", PHOTO),
        ("only-masked.png", [*PHOTO, "--mask", OLD / "mask.png"]),
        ("outpaint.png", PHOTO),
    ],
)
def test_a_picture_is_drawn_again_as_it_was(zimage, name, flags):
    run = zimage("generate", "--from", OLD / name, "--device", "cpu", *flags, "-o", "again.png")
    assert "differ" not in run.err
    again, old = (np.asarray(Image.open(path), int) for path in ("again.png", OLD / name))
    assert np.abs(again - old).max() <= 1  # Another CPU may round otherwise.
    assert read_metadata(Path("again.png")).record == read_metadata(OLD / name).record


def test_a_batch_with_names_and_a_manifest_resumes(zimage):
    shutil.copytree(OLD / "batch", "out")
    generate = ["generate", "--model", "demo", "--device", "cpu", "-W", 32, "-H", 32, "--steps", 3]
    assert "0 of 2 pictures" in zimage(*generate, "--prompts", OLD / "products.csv", "-o", "out").err
