"""Pictures side by side."""

import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from zimage.pictures.reading import open_image
from zimage.pictures.saving import save_picture

GAP = 4
HEADING_HEIGHT = 24
SAVED_GRID_SIDE = 8192


def grid(items: Sequence[Any], max_side: int, load: Callable[[Any], Image.Image] = lambda item: item) -> Image.Image:
    """Returns a sheet that is about square. One picture at a time is held at its full size."""
    columns = math.ceil(math.sqrt(len(items)))
    side = max(1, max_side // columns - GAP)

    def shrunk(picture: Image.Image) -> Image.Image:
        small = picture.copy()
        small.thumbnail((side, side))
        return small

    return contact_sheet([shrunk(load(item)) for item in items], columns)


def contact_sheet(pictures: Sequence[Image.Image], columns: int, headings: Sequence[str] = ()) -> Image.Image:
    """Lays the pictures out row by row, each in the middle of a cell that the largest would fill."""
    width, height = (max(sizes) + GAP for sizes in zip(*(picture.size for picture in pictures), strict=True))
    top = HEADING_HEIGHT if headings else 0
    sheet = Image.new("RGB", (columns * width + GAP, top + -(-len(pictures) // columns) * height + GAP), "white")
    for column, heading in enumerate(headings):
        middle = column * width + (width + GAP) // 2, top // 2 + 2
        ImageDraw.Draw(sheet).text(middle, heading, "black", ImageFont.load_default(16), "mm")
    for index, picture in enumerate(pictures):
        left, upper = (width + GAP - picture.width) // 2, top + (height + GAP - picture.height) // 2
        sheet.paste(picture, (index % columns * width + left, index // columns * height + upper))
    return sheet


def save_grid(paths: list[Path]) -> Path:
    """Saves a sheet beside these pictures. It is named after what it shows, so it replaces no other."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    sheet = grid(paths, SAVED_GRID_SIDE, lambda path: open_image(path, path))
    return save_picture(sheet, paths[0].with_name(f"grid-{digest.hexdigest()[:6]}.png"))
