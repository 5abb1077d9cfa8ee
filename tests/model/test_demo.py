"""The demo model: trained weights, and pictures whose content can be checked."""

import itertools
import random

import diffusers
import numpy as np
import pytest
import shapes
import torch
from PIL import Image
from tiny import draw, paint, psnr

from zimage import ZImagePipeline, files

FOLDER = files.shipped("models") / "demo"


@pytest.fixture(scope="module")
def demo():
    pipe = ZImagePipeline.from_pretrained("demo")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def silhouette(picture):
    return np.abs(np.asarray(picture, float) - shapes.BACKGROUND).max(axis=-1) > 50


def recognise(picture):
    """The scene that is most like the picture, and how well its outline fits, from 0 to 1."""
    inside, rng = silhouette(picture), random.Random(0)
    paint = np.median(np.asarray(picture)[inside], axis=0)
    colour = min(shapes.COLOURS, key=lambda name: np.abs(paint - shapes.COLOURS[name]).sum())
    steps = tuple(round(4 * (axis.mean() / shapes.SIZE - 0.5)) for axis in np.nonzero(inside)[::-1])
    [position] = [name for name, place in shapes.POSITIONS.items() if place == steps]

    def fit(shape):
        others = (silhouette(shapes.draw(shapes.Scene(colour, shape, position), rng)) for _ in range(12))
        return max((inside & other).sum() / (inside | other).sum() for other in others)

    overlap, shape = max((fit(shape), shape) for shape in shapes.SHAPES)
    return shapes.Scene(colour, shape, position), overlap


def test_a_clean_red_circle(zimage):
    result = zimage("generate", "--model", "demo", "-p", "a red circle", "--seed", 1)
    assert "demo model" in result.err
    picture = Image.open(result.files[0])
    assert picture.size == (128, 128)
    assert recognise(picture)[0] == shapes.Scene("red", "circle", "centre")
    pixels = np.asarray(picture, float)
    near = [np.abs(pixels - colour).max(axis=-1) < 16 for colour in (shapes.BACKGROUND, shapes.COLOURS["red"])]
    assert (near[0] | near[1]).mean() > 0.97  # All but the outline.


@pytest.mark.parametrize("seed", range(18))
def test_it_follows_colour_shape_and_position(demo, seed):
    choices = (shapes.COLOURS, shapes.SHAPES, shapes.POSITIONS)
    scene = shapes.Scene(*(next(itertools.islice(itertools.cycle(names), seed + seed // 8, None)) for names in choices))
    seen, overlap = recognise(draw(demo, prompt=f"a {scene.colour} {scene.shape} in the {scene.position}", seed=seed))
    assert seen == scene
    assert overlap > 0.8


@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, 90), (torch.bfloat16, 40), (torch.float16, 40)])
def test_trained_weights_give_diffusers_picture(dtype, least):
    settings = {"prompt": "a blue square on the left", "width": 128, "height": 128, "num_inference_steps": 8}
    ours = ZImagePipeline.from_pretrained("demo", dtype=dtype).to("cpu")
    theirs = diffusers.ZImagePipeline.from_pretrained(FOLDER, dtype=torch.float32)
    assert psnr(paint(ours, **settings), paint(theirs, **settings)) > least
