"""Pictures side by side."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

GAP, HEADING_HEIGHT = 4, 24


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
