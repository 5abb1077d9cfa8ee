"""The gallery's folder. released_gallery/ was written by the page of commit 7685a61, from the demo model."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from serving import png

from zimage.serve import gallery
from zimage.serve.errors import ApiError
from zimage.serve.gallery import Gallery

RELEASED = Path(__file__).with_name("released_gallery")
STARRED, EDIT = sorted(path.name for path in RELEASED.glob("*.png"))
[DELETED_EDIT] = (path.name for path in RELEASED.glob(".trash/*"))
RED, BLUE = png(Image.new("RGB", (8, 8), "red")), png(Image.new("RGB", (16, 8), "blue"))


@pytest.fixture
def released(tmp_path):
    return Gallery(shutil.copytree(RELEASED, tmp_path / "gallery", copy_function=shutil.copy))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def make_old(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))


def photo_of(kept, name):
    return kept.source(kept.details(name)[1]["init_image"]["sha256"])


def test_a_released_gallery_opens_whole(released):
    released.tidy()
    assert released.page("", False, None) == [EDIT, STARRED]
    assert (released.page("", True, None), released.page("BLUE", False, None)) == ([STARRED], [EDIT])
    assert released.thumbnail(EDIT).startswith(b"\xff\xd8")
    assert released.restore(DELETED_EDIT) == DELETED_EDIT
    assert released.is_favourite(DELETED_EDIT)
    corners = [Image.open(photo_of(released, name)).getpixel((0, 0)) for name in (EDIT, DELETED_EDIT)]
    assert corners == [(0, 128, 0), (255, 165, 0)]


def test_old_trash_goes_with_the_photos_that_only_it_needed(released):
    folder, needed = released.folder, photo_of(released, EDIT)
    shutil.copy(folder / EDIT, folder / ".trash")
    make_old(folder)
    released.delete(STARRED)
    released.tidy()
    assert list(contents(folder / ".trash")) == [STARRED]
    assert list(contents(folder / ".sources")) == [needed.name]


def test_the_users_own_files_are_never_removed_or_replaced(tmp_path):
    names = ["holiday.png", ".trash/old.png", ".trash/notes.txt", ".sources/thesis.tex", ".sources/deep/a.png"]
    names += [f".sources/{hashlib.sha256(RED).hexdigest()}", ".favourites/holiday.png", ".thumbnails/holiday.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(RED)
    make_old(tmp_path)
    kept = Gallery(tmp_path)
    kept.thumbnail("holiday.png")
    kept.set_favourite("holiday.png", False)
    with pytest.raises(ApiError, match="another file is at"):
        kept.set_favourite("holiday.png", True)
    kept.delete("holiday.png")
    kept.tidy()
    kept.restore("holiday.png")
    assert contents(tmp_path) == dict.fromkeys(names, RED)
    assert {(tmp_path / name).stat().st_mtime for name in names} == {0}


def test_two_pictures_of_one_name_both_survive_the_trash(tmp_path):
    kept, holiday = Gallery(tmp_path), tmp_path / "holiday.png"
    holiday.write_bytes(RED)
    kept.set_favourite("holiday.png", True)
    red = kept.delete("holiday.png")
    holiday.write_bytes(BLUE)
    assert not kept.is_favourite("holiday.png")
    blue = kept.delete("holiday.png")
    assert contents(tmp_path / ".trash") == {red: RED, blue: BLUE}
    holiday.write_bytes(b"a third")
    red, blue = kept.restore(red), kept.restore(blue)
    assert [(tmp_path / name).read_bytes() for name in (red, blue, "holiday.png")] == [RED, BLUE, b"a third"]
    assert kept.page("", True, None) == [red]


def test_a_thumbnail_follows_its_picture(tmp_path):
    kept, holiday = Gallery(tmp_path), tmp_path / "holiday.png"
    holiday.write_bytes(RED)
    red = kept.thumbnail("holiday.png")
    assert kept.details("holiday.png")[0] == (8, 8)
    holiday.write_bytes(BLUE)
    make_old(tmp_path)
    blue = kept.thumbnail("holiday.png")
    assert (blue != red, kept.details("holiday.png")[0]) == (True, (16, 8))
    kept.tidy()
    assert list(contents(tmp_path / ".thumbnails").values()) == [blue]


def test_a_large_gallery_is_listed_without_opening_its_files(tmp_path, monkeypatch):
    for index in range(2000):
        (tmp_path / f"{index:05}.png").touch()
    opened, kept = [], Gallery(tmp_path)
    monkeypatch.setattr(gallery, "peek_record", lambda path: opened.append(path) or ((1, 1), None))
    first = kept.page("", False, None)
    assert (first[0], kept.page("", False, first[-1])[0], opened) == ("01999.png", "01951.png", [])
