import random

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import DEVICES

from zimage.engine.pixels import from_bytes, to_bytes
from zimage.engine.resizing import lanczos


@pytest.mark.parametrize("device", DEVICES)
def test_lanczos_gives_pillows_bytes(device):
    rng = random.Random(0)
    sizes = [((64, 48), (256, 192)), ((1, 1), (5, 3)), ((300, 7), (1, 7))]
    sizes += [[(rng.randint(8, 200), rng.randint(8, 200)) for _ in range(2)] for _ in range(40)]
    for index, ((width, height), size) in enumerate(sizes):
        picture = Image.fromarray(np.random.default_rng(index).integers(0, 256, (height, width, 3), np.uint8))
        ours = lanczos(to_bytes(picture, torch.device(device)), size)
        # Which side Pillow resizes first depends on its version.
        across = picture.resize((size[0], height), Image.Resampling.LANCZOS)
        assert np.array_equal(ours.cpu(), across.resize(size, Image.Resampling.LANCZOS)), (picture.size, size)


@pytest.mark.parametrize("device", DEVICES)
def test_every_device_makes_the_same_floats_of_bytes(device):
    pixels = np.arange(256, dtype=np.uint8)
    assert np.array_equal(from_bytes(torch.from_numpy(pixels).to(device)).cpu(), pixels.astype(np.float32) / 255)
