"""A folder of photos as a batch, and what the manifest says of each picture."""

import csv
import itertools
from pathlib import Path

import pytest
import tiny

from zimage.batch import manifest
from zimage.batch.drawing import Task
from zimage.errors import InputError

QUICK = ["generate", "--model", "demo", "--device", "cpu", "--steps", 2, "--seed", 5]
EDIT = [*QUICK, "-p", "a blue square", "-i", "photos", "-o", "out"]


@pytest.fixture
def photos(zimage):
    Path("photos/older").mkdir(parents=True)
    for seed, name in enumerate(["mug.JPG", "plate.jpg", "plate.png"]):
        tiny.photo(32, 16, seed).save(f"photos/{name}")
    for name in ("._mug.JPG", "Thumbs.db", "scan.tif"):
        Path("photos", name).touch()


def facts():
    with Path("out/manifest.csv").open(encoding="utf-8-sig") as file:
        return [tuple(row[column] for column in ("picture", *manifest.FACTS)) for row in csv.DictReader(file)]


def states():
    return [state for _, state, _, _ in facts()]


def test_each_photo_is_edited_as_it_would_be_alone_and_only_once(zimage, photos):
    run = zimage(*EDIT)
    assert "not photos that zimage reads: older, scan.tif." in run.err
    zimage(*QUICK, "-p", "a blue square", "-i", "photos/plate.jpg", "--seed", 6, "-o", "alone.png")
    assert Path("alone.png").read_bytes() == Path("out/plate-jpg.png").read_bytes()
    tiny.photo(16, 16).save("photos/bowl.webp")
    assert zimage(*EDIT).out.split() == [str(Path("out/bowl.png"))]
    assert facts() == [
        ("mug.png", "drawn", "5", str(Path("photos/mug.JPG"))),
        ("plate-jpg.png", "drawn", "6", str(Path("photos/plate.jpg"))),
        ("plate-png.png", "drawn", "7", str(Path("photos/plate.png"))),
        ("bowl.png", "drawn", "5", str(Path("photos/bowl.webp"))),
    ]


@pytest.mark.parametrize("flags", [["--format", "jpg"], ["--no-metadata"]])
def test_a_row_that_moves_keeps_the_seed_that_drew_it(zimage, photos, flags):
    zimage(*EDIT, *flags)
    before = facts()
    Path("photos/mug.JPG").unlink()
    assert (zimage(*EDIT, *flags).out, facts()) == ("", before)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "photos/../photos"], "mixed with the photos"),
        (["-o", "a.png"], "drawn into a folder"),
        (["-i", "photos/older"], "has no PNG"),
        (["--prompts", "a.txt"], "neither --prompts nor --from"),
        (["-p", "another"], "takes one --prompt"),
        ([], f"error: {Path('photos/torn.png')} is not"),
    ],
)
def test_a_folder_that_cannot_be_edited(zimage, photos, flags, message):
    Path("photos/torn.png").write_text("torn")
    run = zimage(*EDIT, *flags)
    assert (run.code, run.out, message in run.err) == (2, "", True), run.err


def test_the_states_follow_the_drawing_and_an_interruption(zimage, photos, monkeypatch):
    save, seen = Task.save, []

    def save_two(task, data):
        seen.append(states())
        if len(seen) == 3:
            raise KeyboardInterrupt
        return save(task, data)

    monkeypatch.setattr(Task, "save", save_two)
    # On this clock, the states are due after the first picture only.
    monkeypatch.setattr(manifest, "time", type("Clock", (), {"monotonic": itertools.count().__next__}))
    assert zimage(*EDIT).code == 130
    assert [each.count("drawn") for each in seen] == [0, 1, 1]
    assert states() == ["drawn", "drawn", "not drawn"]


def test_a_manifest_that_is_locked_meanwhile_stops_no_drawing(zimage, photos, monkeypatch):
    save = Task.save

    def refuse(*_):
        raise InputError("it is locked")

    with monkeypatch.context() as patch:
        patch.setattr(Task, "save", lambda *inputs: patch.setattr(manifest, "_write", refuse) or save(*inputs))
        run = zimage(*EDIT)
    assert (run.code, len(run.out.split()), "states are out of date" in run.err) == (0, 3, True)
    assert (zimage(*EDIT).out, states()) == ("", ["drawn"] * 3)
