"""Our PNG encoder and our resize beside Pillow's own. `python benchmarks/pictures.py` needs no GPU."""

import io
import json
import statistics
import sys
import timeit
import zlib
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
from PIL import Image

from zimage.pictures.encoding import Encoding
from zimage.pictures.fitting import LANCZOS, resized


def _photo(width: int, height: int) -> Image.Image:
    """It is smooth, with a little grain."""
    rng = np.random.default_rng(0)
    smooth = np.asarray(Image.fromarray(rng.integers(8, 248, (24, 32, 3), np.uint8)).resize((width, height)))
    return Image.fromarray((smooth + rng.normal(0, 2, smooth.shape)).clip(0, 255).astype(np.uint8))


def _pillow_png(picture: Image.Image) -> None:
    """These are Pillow's quickest settings that still compress."""
    picture.save(io.BytesIO(), "PNG", compress_level=1, compress_type=zlib.Z_RLE)


def _times(**rivals: partial) -> dict[str, float]:
    return {name: statistics.median(timeit.repeat(rival, number=1, repeat=5)) for name, rival in rivals.items()}


def measure(_: object) -> dict:
    result = {}
    for side in (1024, 4096):
        picture = _photo(side, side)
        times = _times(ours=partial(Encoding().encode, picture), pillow=partial(_pillow_png, picture))
        result[f"saving a {side}x{side} PNG"] = times
    for before, after in (((4032, 3024), (1168, 880)), ((1168, 880), (4032, 3024))):
        picture = _photo(*before)
        times = _times(ours=partial(resized, picture, after), pillow=partial(picture.resize, after, LANCZOS))
        result["resizing {}x{} to {}x{}".format(*before, *after)] = times
    return result


if __name__ == "__main__":
    print(json.dumps(measure(None)))
