"""`mask_marks` and `mask_blur`, in each front end."""

import json
from pathlib import Path

import numpy as np
import pytest
import serving
from PIL import Image
from serving import picture_of, png
from tiny import box_mask, photo

from zimage.pictures.masks import filled
from zimage.pictures.metadata import read_metadata
from zimage.sampling.noise import seeded

GENERATE = ["generate", "--model", "demo", "--device", "cpu", "--steps", 1, "--seed", 1]
SETTINGS = {"prompt": "a red circle", "num_inference_steps": 1}


def layer(size, box, colour):
    picture = Image.new("RGBA", size)
    picture.paste(colour, box)
    return picture


def changed(picture, original):
    return (np.asarray(picture) != np.asarray(original.convert("RGB"))).any(-1)


@pytest.fixture(scope="module")
def demo():
    pipe = serving.demo()
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture(scope="module")
def server():
    with serving.in_process(serving.demo) as server:
        yield server


@pytest.mark.parametrize("size", [(64, 48), (403, 301)], ids=["at the working size", "larger"])
@pytest.mark.parametrize("more", [{}, {"only_masked": True}, {"outpaint": (0, 0, 16, 0)}])
def test_a_new_background_leaves_every_pixel_of_a_flat_product(demo, size, more):
    product = layer(size, (13, 11, 45, 37), (20, 60, 200, 255))
    [picture] = demo(**SETTINGS, image=product, mask_image=product, width=64, generator=seeded(1), **more).images
    is_product = np.asarray(product)[..., 3] > 0
    on_white = Image.alpha_composite(Image.new("RGBA", size, "white"), product)
    is_changed = changed(picture.crop((0, 0, *size)), on_white)
    assert not is_changed[is_product].any()
    assert is_changed[~is_product].all()
    record = json.loads(picture.info["zimage"])
    assert (record["mask_marks"], record["mask_blur"]) == ("clear", 0)


@pytest.mark.parametrize(("blur", "reach"), [(0, 0), (1, 1), (5, 5), (None, 16), (24, 24)])
def test_the_fade_reaches_as_far_as_the_blur_and_takes_nothing_from_the_mask(demo, blur, reach):
    original, mask = photo(64, 32), box_mask((64, 32), (0, 0, 16, 32))
    settings = SETTINGS | {"image": original, "mask_image": mask, "output_type": "np"}
    faded, sharp = (demo(**settings, mask_blur=each, generator=seeded(1)).images[0] for each in (blur, 0))
    is_changed = (faded != np.asarray(original, np.float32) / 255).any((0, 2))
    assert is_changed.tolist() == [column < 16 + reach for column in range(64)]
    assert np.array_equal(faded[:, :16], sharp[:, :16])


def test_filling_from_the_surroundings_leaves_no_trace_of_what_was_masked(demo):
    wall, mask = Image.new("RGB", (64, 48), (200, 120, 40)), box_mask((64, 48), (13, 9, 45, 33))
    blue, green = (Image.composite(Image.new("RGB", wall.size, colour), wall, mask) for colour in ("blue", "green"))

    def edit(picture, fill):
        settings = {"strength": 0.5, "mask_image": mask, "mask_fill": fill, "generator": seeded(1)}
        return demo("a red circle", num_inference_steps=2, image=picture, **settings).images[0]

    assert np.array_equal(edit(blue, "surroundings"), edit(green, "surroundings"))
    assert not np.array_equal(edit(blue, "original"), edit(green, "original"))
    # Pillow rounds each colour that is partly clear.
    assert np.abs(np.asarray(filled(blue, mask), int) - np.asarray(wall)).max() <= 4


def test_every_front_end_takes_the_marks_and_the_blur(zimage, demo, server):
    original, strokes = photo(48, 32), layer((48, 32), (8, 8, 24, 24), "red")
    original.save("photo.png")
    strokes.save("strokes.png")
    edit = [*GENERATE, "-p", "a red circle", "-i", "photo.png", "--mask", "strokes.png"]
    refused = zimage(*edit)
    assert (refused.code, "--mask-marks opaque or --mask-marks clear" in refused.err) == (2, True)
    zimage(*edit, "--mask-marks", "opaque", "--mask-blur", 0, "-o", "a.png")
    expected = Image.open("a.png")
    assert np.array_equal(changed(expected, original), np.asarray(strokes)[..., 3] > 0)

    again_flags = ["generate", "--from", "a.png", "--device", "cpu", "-i", "photo.png", "--mask", "strokes.png"]
    assert Path(zimage(*again_flags).out.strip()).read_bytes() == Path("a.png").read_bytes()
    assert "either could be" in zimage(*again_flags, "--without", "mask-marks").err
    Path("a.csv").write_text("prompt,image,mask_marks,mask_blur\na red circle,photo.png,opaque,0\n")
    row = zimage(*GENERATE, "--prompts", "a.csv", "--mask", "strokes.png", "-o", "out")
    assert Path(row.out.strip()).read_bytes() == Path("a.png").read_bytes()
    own = {"mask_marks": "opaque", "mask_blur": 0}
    assert np.array_equal(
        demo(**SETTINGS, image=original, mask_image=strokes, generator=seeded(1), **own)[0][0], expected
    )
    reply = server.images.edit(
        prompt="a red circle", image=png(original), mask=png(strokes), extra_body=own | {"seed": 1, "steps": 1}
    )
    assert np.array_equal(picture_of(reply.data[0]), expected)


def test_the_recorded_marks_are_for_the_recorded_mask_alone(zimage):
    photo(48, 32).save("photo.png")
    layer((48, 32), (8, 8, 24, 24), "white").save("strokes.png")
    box_mask((48, 32), (0, 0, 8, 8)).save("plain.png")
    zimage(*GENERATE, "-p", "a red circle", "-i", "photo.png", "--mask", "strokes.png", "-o", "a.png")
    zimage("generate", "--from", "a.png", "--device", "cpu", "-i", "photo.png", "--mask", "plain.png", "-o", "b.png")
    assert [read_metadata(Path(name)).record.get("mask_marks") for name in ("a.png", "b.png")] == ["opaque", None]


@pytest.mark.parametrize("colour", ["black", "white", "red"])
def test_openais_api_repaints_what_is_clear_around_an_opaque_subject(server, colour):
    original, mask = photo(48, 32), layer((48, 32), (16, 8, 32, 24), colour)
    options = {"prompt": "a red circle", "extra_body": {"steps": 1, "seed": 1, "mask_blur": 0}}
    reply = server.images.edit(image=png(original), mask=png(mask), **options)
    assert np.array_equal(changed(picture_of(reply.data[0]), original), np.asarray(mask)[..., 3] == 0)


def test_openais_api_keeps_a_cut_out_that_comes_with_no_mask(server):
    product = layer((48, 32), (16, 8, 32, 24), "blue")
    [item] = server.images.edit(prompt="a red circle", image=png(product), extra_body={"steps": 1}).data
    assert (np.asarray(picture_of(item))[8:24, 16:32] == (0, 0, 255)).all()
    assert item.zimage["mask"] == item.zimage["init_image"]
