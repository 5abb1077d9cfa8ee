"""Pictures side by side."""

import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from zimage import files
from zimage.pictures.encoding import Encoding
from zimage.pictures.reading import open_image
from zimage.pictures.saving import save_picture

GAP = 4
HEADING_HEIGHT = 24
SAVED_GRID_SIDE = 8192


def grid(
    items: Sequence[Any],
    max_side: int,
    load: Callable[[Any], Image.Image] = lambda item: item,
    headings: Sequence[str] = (),
    row_labels: Sequence[str] = (),
) -> Image.Image:
    """Returns a sheet that is about square, unless it has headings. One picture at a time is held at its full size."""
    columns = len(headings) or math.ceil(math.sqrt(len(items)))
    side = max(1, max_side // max(columns, len(row_labels)) - GAP)

    def shrunk(picture: Image.Image) -> Image.Image:
        small = picture.copy()
        small.thumbnail((side, side))
        return small

    return contact_sheet([shrunk(load(item)) for item in items], columns, headings, row_labels)


def contact_sheet(
    pictures: Sequence[Image.Image], columns: int, headings: Sequence[str] = (), row_labels: Sequence[str] = ()
) -> Image.Image:
    """Lays the pictures out row by row, each in the middle of a cell that the largest would fill."""
    width, height = (max(sizes) + GAP for sizes in zip(*(picture.size for picture in pictures), strict=True))
    band = max(HEADING_HEIGHT, min(width, height) // 16)
    top, margin = band * bool(headings), band * bool(row_labels)
    sheet = Image.new(
        "RGB", (margin + columns * width + GAP, top + -(-len(pictures) // columns) * height + GAP), "white"
    )
    for column, heading in enumerate(headings):
        sheet.paste(_label(heading, width, band), (margin + column * width + GAP // 2, 0))
    for row, label in enumerate(row_labels):
        sheet.paste(
            _label(label, height, band).transpose(Image.Transpose.ROTATE_90), (0, top + row * height + GAP // 2)
        )
    for index, picture in enumerate(pictures):
        left, upper = (width + GAP - picture.width) // 2, top + (height + GAP - picture.height) // 2
        sheet.paste(picture, (margin + index % columns * width + left, index // columns * height + upper))
    return sheet


def _label(text: str, width: int, height: int) -> Image.Image:
    """A long text is set smaller, and then loses its middle."""
    text = " ".join(text.split())
    for size in range(2 * height // 3, height // 3, -1):
        if (font := ImageFont.load_default(size)).getlength(text[:500]) <= width:
            break
    half = min(len(text), 500) // 2
    while font.getlength(text[:500]) > width and half > 1:
        half -= 1
        text = f"{text[:half]}...{text[-half:]}"
    label = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(label).text((width / 2, height / 2 + 1), text, "black", font, "mm")
    return label


def save_grid(
    paths: list[Path], headings: Sequence[str] = (), row_labels: Sequence[str] = (), output: Path | None = None
) -> Path:
    """Saves a sheet. With no `output` it lies beside the pictures, and is named after what it shows."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    sheet = grid(paths, SAVED_GRID_SIDE, lambda path: open_image(path, path), headings, row_labels)
    if output:
        return save_picture(sheet, output)
    path, data = paths[0].with_name(f"grid-{digest.hexdigest()[:6]}.png"), Encoding().encode(sheet)
    with files.writing(path):
        # A sheet of that name with other content has other labels, or has been edited, and so it is kept.
        is_saved = path.is_file() and path.read_bytes() == data
        return path if is_saved else files.write_without_replacing(path, data)
