"""Masks, resizing and encoding, with no model."""

import io
import multiprocessing
import os
import random

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw, PngImagePlugin
from tiny import photo, psnr

from zimage import save_picture
from zimage.errors import InputError
from zimage.pictures import fitting
from zimage.pictures.encoding import Encoding
from zimage.pictures.masks import covering
from zimage.pictures.reading import from_python
from zimage.pictures.threads import in_parallel

SIZE = 120, 90


def test_no_masked_pixel_is_lost_at_any_size():
    rng = random.Random(0)
    for _ in range(200):
        size, smaller = ((rng.randint(1, most), rng.randint(1, most)) for most in (400, 60))
        point = [rng.randrange(side) for side in size]
        ImageDraw.Draw(mask := Image.new("L", size)).point(point, 255)
        result = covering(mask, smaller)
        assert result.getpixel([int((at + 0.5) * new / old) for at, new, old in zip(point, smaller, size, strict=True)])
        left, top, right, bottom = result.getbbox()
        assert right - left <= smaller[0] / size[0] + 2
        assert bottom - top <= smaller[1] / size[1] + 2


def test_resizing_on_threads_gives_pillows_bytes(monkeypatch):
    monkeypatch.setattr(fitting, "MIN_SHARED_PIXELS", 0)
    rng = random.Random(0)
    for _ in range(50):
        width, scale = rng.randint(80, 200), rng.uniform(0.25, 3)
        picture = photo(width, round(width * rng.uniform(0.5, 1.5)))
        size = round(scale * picture.width), round(scale * picture.height)
        box = rng.randint(0, 4), rng.randint(0, 4), rng.randint(5, size[0]), rng.randint(5, size[1])
        assert np.array_equal(fitting.resized(picture, size, box=box), picture.resize(size, fitting.LANCZOS).crop(box))


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (700, 300), (90_000, 2)])
def test_pillow_reads_our_png(size):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    picture.info = {"icc_profile": b"profile", "zimage": "{}", "parameters": "猫"}
    data = Encoding().encode(picture)
    Image.open(io.BytesIO(data)).verify()
    assert np.array_equal(read := Image.open(io.BytesIO(data)), picture)
    assert read.info == picture.info


def test_avif_heic_and_damaged_exif_open(tmp_path, monkeypatch):
    picture = photo(64, 48)
    picture.save(tmp_path / "a.avif", quality=95)
    pillow_heif.from_pillow(picture).save(tmp_path / "a.heic", quality=95)
    (chunks := PngImagePlugin.PngInfo()).add(b"eXIf", b"not TIFF at all")
    picture.save(tmp_path / "a.png", pnginfo=chunks)
    for path in tmp_path.iterdir():
        assert psnr(from_python("init_image", path).image, picture, 255) > 25
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"extra \[heic\]"):
        from_python("init_image", tmp_path / "a.heic")


def test_a_replaced_picture_keeps_its_mode(tmp_path):
    path = save_picture(photo(16, 16), tmp_path / "a.png")
    path.chmod(0o600)
    assert save_picture(photo(16, 16), path).stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_threads_of_its_own():
    assert in_parallel(abs, range(-50, 0))[0] == 50
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(in_parallel, (abs, [-1, -2])).get(timeout=30) == [1, 2]
