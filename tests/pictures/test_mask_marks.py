"""What a mask marks, with no model."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps
from tiny import box_mask, photo

from zimage.errors import InputError
from zimage.pictures.mask_marks import read_mask
from zimage.pictures.reading import from_python

SIZE = 120, 90
PHOTO = photo(*SIZE)
SUBJECT = box_mask(SIZE, (40, 30, 80, 60))
BACKGROUND = ImageOps.invert(SUBJECT)


def erased(picture, mask):
    picture = picture.convert("RGBA")
    picture.putalpha(ImageOps.invert(mask))
    return picture


def painted(colour, mask):
    layer = Image.new("RGBA", SIZE)
    layer.paste(colour, mask=mask)
    return layer


def read(mask, picture=PHOTO, marks=None):
    return read_mask(from_python("mask", mask), from_python("init_image", picture), marks)


@pytest.mark.parametrize("box", [(30, 20, 70, 60), (0, 0, 30, 40), (5, 40, 115, 42), (4, 4, 116, 86)])
@pytest.mark.parametrize(
    "make",
    [
        lambda mask: mask.convert("RGBA"),
        lambda mask: mask.convert("1"),
        lambda mask: erased(mask, box_mask(SIZE, (119, 89, 120, 90))),
        lambda mask: erased(PHOTO, mask),
        lambda mask: erased(photo(*SIZE, seed=1), mask),
        lambda mask: erased(Image.new("L", SIZE, 255), mask),
        lambda mask: erased(Image.new("L", SIZE), mask).convert("LA"),
        lambda mask: painted("white", mask),
        lambda mask: painted((255, 255, 255, 100), mask),
        lambda mask: painted("white", mask).quantize(),
    ],
)
def test_white_and_holes_need_no_flag(make, box):
    mask = box_mask(SIZE, box)
    marked = read(make(mask))
    assert np.array_equal(marked.mask.image, mask)
    assert not marked.is_cut_out


@pytest.mark.parametrize(
    "mask",
    [
        painted("black", SUBJECT),
        painted((255, 0, 0, 100), SUBJECT),
        painted("blue", SUBJECT).quantize(),
        erased(photo(*SIZE, seed=1), BACKGROUND),
        painted("white", box_mask(SIZE, (0, 0, 60, 90))),
        erased(SUBJECT, box_mask(SIZE, (0, 0, 30, 30))),
        erased(SUBJECT.filter(ImageFilter.BoxBlur(6)), box_mask(SIZE, (0, 0, 1, 1))),
    ],
    ids=[
        "black",
        "translucent",
        "palette",
        "another photo's cut-out",
        "half white",
        "white on black with a hole",
        "soft",
    ],
)
def test_what_could_mean_either_part_is_refused_until_the_flag_says_which(mask):
    with pytest.raises(InputError, match="`mask_marks=opaque` or `mask_marks=clear`"):
        read(mask)
    is_opaque = np.asarray(mask.convert("RGBA"))[..., 3] > 0
    assert np.array_equal(np.asarray(read(mask, marks="opaque").mask.image) >= 128, is_opaque)
    assert (np.asarray(read(mask, marks="clear").mask.image)[~is_opaque] == 255).all()


@pytest.mark.parametrize("product", [PHOTO, *(Image.new("RGB", SIZE, colour) for colour in ("blue", "black", "white"))])
def test_a_cut_out_as_its_own_mask_marks_its_background_whatever_its_colours(product):
    cut_out = erased(product, BACKGROUND)
    marked = read(cut_out, cut_out.copy())
    assert np.array_equal(marked.mask.image, BACKGROUND)
    assert (marked.marks, marked.is_cut_out) == ("clear", True)


def test_a_cut_out_is_known_beside_the_photo_that_it_was_cut_from():
    PHOTO.resize((240, 180)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    assert read(erased(PHOTO, BACKGROUND), Image.open(jpeg)).is_cut_out
    nearly_white = PHOTO.point(lambda value: 245 + value // 25)
    assert read(erased(nearly_white, BACKGROUND), nearly_white).is_cut_out
    portrait = box_mask(SIZE, (0, 30, 120, 90))
    assert read(erased(PHOTO, ImageOps.invert(portrait))).is_cut_out


def test_strokes_that_match_the_photo_by_chance_are_no_cut_out():
    white = painted("white", SUBJECT)
    assert read(white, Image.new("RGB", SIZE, "white")).marks == "opaque"
    assert read(white, erased(PHOTO, BACKGROUND)).marks == "opaque"
    with pytest.raises(InputError, match="either could be"):
        read(painted("black", SUBJECT), Image.new("RGB", SIZE))


def test_white_leaves_out_what_is_clear_and_what_is_dark():
    layer = Image.new("RGBA", SIZE, (255, 255, 255, 0))
    layer.paste("white", mask=SUBJECT)
    layer.paste("navy", (0, 0, 20, 20))
    assert np.array_equal(np.asarray(read(layer, marks="white").mask.image) >= 128, np.asarray(SUBJECT) > 0)


@pytest.mark.parametrize(
    ("mask", "marks", "message"),
    [
        (Image.new("L", SIZE), None, "has no white"),
        (painted("blue", SUBJECT), "white", "has no white"),
        (SUBJECT, "clear", "has no clear part"),
        (SUBJECT, "opaque", "has no clear part"),
        (Image.new("RGBA", SIZE), "opaque", "is clear all over"),
        (Image.new("RGBA", SIZE), None, "is clear all over"),
    ],
)
def test_a_mask_that_marks_nothing_is_refused(mask, marks, message):
    with pytest.raises(InputError, match=message):
        read(mask, marks=marks)
