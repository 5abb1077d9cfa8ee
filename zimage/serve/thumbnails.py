"""Small copies of pictures, for the page to show."""

from PIL import Image

from zimage.pictures.encoding import Encoding
from zimage.pictures.reading import as_rgb


def small_copy(picture: Image.Image, longest_side: int, suffix: str = ".jpg") -> bytes:
    """It is upright, and in RGB as the model would see it. `picture` itself may be shrunk."""
    small = as_rgb(picture)
    small.thumbnail((longest_side, longest_side))
    return Encoding(suffix, metadata=False).encode(small, threads=False)
