"""A picture as the bytes of a file."""

import io
from dataclasses import dataclass
from typing import Any

from PIL import Image

from zimage.pictures.metadata import Record, info_entries, save_options

JPEG_OPTIONS = {"format": "JPEG", "quality": 95}
PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    # Run-length matching alone (zlib's Z_RLE) suits filtered photos, and is the quickest deflate.
    ".png": {"format": "PNG", "compress_level": 1, "compress_type": 3},
    ".jpg": JPEG_OPTIONS,
    ".jpeg": JPEG_OPTIONS,
    ".webp": {"format": "WEBP", "quality": 95},
}
SUFFIXES = tuple(PILLOW_OPTIONS)


@dataclass(frozen=True)
class Encoding:
    suffix: str = ".png"
    metadata: bool = True
    quality: int | None = None

    @property
    def container(self) -> str:
        return PILLOW_OPTIONS[self.suffix.lower()]["format"]

    def check(self, record: Record) -> None:
        """Refuses, before it is drawn, a picture that could not be encoded."""
        if self.metadata and self.container == "JPEG":
            save_options(info_entries(record), self.container)

    def encode(self, picture: Image.Image) -> bytes:
        options = dict(PILLOW_OPTIONS[self.suffix.lower()])
        if self.quality is not None:
            options["quality"] = self.quality
        if self.metadata:
            options |= save_options(picture.info, self.container)
        picture.save(buffer := io.BytesIO(), icc_profile=picture.info.get("icc_profile"), **options)
        return buffer.getvalue()
