"""A picture as the bytes of a file."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from zimage.errors import InputError
from zimage.pictures.metadata import Record, info_entries, save_options

JPEG_OPTIONS = {"format": "JPEG", "quality": 95}
PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG"},
    ".jpg": JPEG_OPTIONS,
    ".jpeg": JPEG_OPTIONS,
    ".webp": {"format": "WEBP", "quality": 95},
}
MAX_SIDES = {"WEBP": 16_383, "JPEG": 65_500}
SUFFIXES = tuple(PILLOW_OPTIONS)


@dataclass(frozen=True)
class Encoding:
    suffix: str = ".png"
    metadata: bool = True
    quality: int | None = None

    @property
    def container(self) -> str:
        return PILLOW_OPTIONS[self.suffix.lower()]["format"]

    def check(self, make_record: Callable[[], Record], size: tuple[int, int]) -> None:
        """Refuses, before it is drawn, a picture that could not be encoded. Only a JPEG's record can be too long."""
        self._check_size(size)
        if self.metadata and self.container == "JPEG":
            save_options(info_entries(make_record()), self.container)

    def encode(self, picture: Image.Image, threads: bool = True) -> bytes:
        """While another picture is drawn, `threads` would only take Python's lock from the one that launches it."""
        self._check_size(picture.size)
        options = dict(PILLOW_OPTIONS[self.suffix.lower()])
        if self.quality is not None:
            options["quality"] = self.quality
        if self.metadata:
            options |= save_options(picture.info, self.container)
        if self.container == "PNG" and picture.mode == "RGB" and not picture.has_transparency_data:
            from zimage.pictures.png import encode_png  # NumPy is slow to import, and `--help` does without it.

            return encode_png(picture, options.get("pnginfo"), picture.info.get("icc_profile"), threads)
        picture.save(buffer := io.BytesIO(), icc_profile=picture.info.get("icc_profile"), **options)
        return buffer.getvalue()

    def _check_size(self, size: tuple[int, int]) -> None:
        if max(size) > (limit := MAX_SIDES.get(self.container, max(size))):
            raise InputError(
                f"the picture is {size[0]}x{size[1]}, and {self.suffix} ends at {limit} a side; save a PNG"
            )
