"""Pictures side by side."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

GAP, HEADING_HEIGHT = 4, 24


def grid(items: Sequence[Any], most_side: int, load: Callable[[Any], Image.Image] = lambda item: item) -> Image.Image:
    """About square. One picture at a time is held at its full size."""
    columns = math.ceil(math.sqrt(len(items)))
    side = max(1, most_side // columns - GAP)

    def shrunk(picture: Image.Image) -> Image.Image:
        small = picture.copy()
        small.thumbnail((side, side))
        return small

    return contact_sheet([shrunk(load(item)) for item in items], columns)


def contact_sheet(pictures: Sequence[Image.Image], columns: int, headings: Sequence[str] = ()) -> Image.Image:
    """Row by row, each in the middle of a cell that the largest would fill."""
    width, height = (max(sizes) + GAP for sizes in zip(*(picture.size for picture in pictures), strict=True))
    top = HEADING_HEIGHT * bool(headings)
    sheet = Image.new("RGB", (columns * width + GAP, top + -(-len(pictures) // columns) * height + GAP), "white")
    for column, heading in enumerate(headings):
        middle = column * width + (width + GAP) // 2, top // 2 + 2
        ImageDraw.Draw(sheet).text(middle, heading, "black", ImageFont.load_default(16), "mm")
    for index, picture in enumerate(pictures):
        left, upper = (width + GAP - picture.width) // 2, top + (height + GAP - picture.height) // 2
        sheet.paste(picture, (index % columns * width + left, index // columns * height + upper))
    return sheet
