"""The files in version_2/ were written by release 0.2.0, from the demo model."""

import shutil
from pathlib import Path

import pytest
from tiny import difference

from zimage.pictures.metadata import read_metadata

OLD = Path(__file__).with_name("version_2")
PHOTO = ["-i", OLD / "photo.png"]
MASKS = OLD / "masks"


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
    assert difference("again.png", OLD / name) <= 1  # Another CPU may round otherwise.
    assert read_metadata(Path("again.png")).record == read_metadata(OLD / name).record


def test_a_batch_with_names_and_a_manifest_resumes(zimage):
    shutil.copytree(OLD / "batch", "out")
    generate = ["generate", "--model", "demo", "--device", "cpu", "-W", 32, "-H", 32, "--steps", 3]
    assert "0 of 2 pictures" in zimage(*generate, "--prompts", OLD / "products.csv", "-o", "out").err


@pytest.mark.parametrize(
    ("mask", "photo", "marks"),
    [
        ("red-strokes.png", OLD / "photo.png", "opaque"),
        ("white-strokes.png", OLD / "photo.png", "opaque"),
        ("flat-cut-out.png", MASKS / "flat-cut-out.png", "opaque"),
        ("cut-out.png", MASKS / "cut-out.png", "clear"),
    ],
)
def test_a_mask_that_was_guessed_is_read_as_it_was(zimage, mask, photo, marks):
    old = MASKS / f"with-{mask}"
    run = zimage("generate", "--from", old, "--device", "cpu", "-i", photo, "--mask", MASKS / mask, "-o", "again.png")
    assert "differ" not in run.err
    assert difference("again.png", old) <= 1
    assert read_metadata(Path("again.png")).record == read_metadata(old).record | {"mask_marks": marks}


def test_a_batch_whose_masks_were_guessed_resumes_as_it_began(zimage):
    generate = ["generate", "--model", "demo", "--device", "cpu", "--steps", 2, "--prompts", MASKS / "rows.csv"]
    assert "either could be" in zimage(*generate, "-o", "new").err
    shutil.copytree(MASKS / "batch", "out")
    assert "0 of 4 pictures" in zimage(*generate, "-o", "out").err
    [lost] = Path("out").glob("00002-*")
    lost.unlink()
    assert zimage(*generate, "-o", "out").out == f"{lost}\n"
    assert difference(lost, MASKS / "batch" / lost.name) <= 1
    assert "0 of 4 pictures" in zimage(*generate, "-o", "out").err
    # Only the last row was read as clear.
    assert "3 of 4 pictures" in zimage(*generate, "--mask-marks", "clear", "-o", "out").err
    assert "0 of 4 pictures" in zimage(*generate, "--mask-marks", "clear", "-o", "out").err
