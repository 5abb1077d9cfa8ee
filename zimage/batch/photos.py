"""A folder of photos as the rows of a batch."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from zimage.batch.rows import Row, Rows, by_line, safe_name
from zimage.errors import InputError
from zimage.files import reading
from zimage.notices import tell
from zimage.request.inputs import InputImage
from zimage.request.request import Request

PHOTO_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif")
# Windows leaves these in a folder of pictures. Other systems' files start with a dot.
SYSTEM_FILES = ("thumbs.db", "desktop.ini")
NAMES_SHOWN = 5


def read_photos(folder: Path, base: Request, suffix: str) -> Rows:
    """Returns a row for each photo. Its picture has the photo's name, with this ending."""
    with reading(folder, InputError):
        entries = sorted(path for path in folder.iterdir() if not _is_hidden(path))
        photos = [path for path in entries if path.suffix.lower() in PHOTO_SUFFIXES and path.is_file()]
    if not photos:
        raise InputError(f"{folder} has no PNG, JPEG, WebP, AVIF or HEIC photo; name the folder that holds them")
    if others := sorted(path.name for path in set(entries) - set(photos)):
        more = f" and {len(others) - NAMES_SHOWN} more" if len(others) > NAMES_SHOWN else ""
        tell(f"Left out, since they are not photos that zimage reads: {', '.join(others[:NAMES_SHOWN])}{more}.")
    stems = Counter(photo.stem.casefold() for photo in photos)

    def read(photo: Path) -> Row:
        stem = photo.stem if stems[photo.stem.casefold()] == 1 else f"{photo.stem}-{photo.suffix[1:]}"
        return Row(replace(base, seed=None, init_image=InputImage.lazily(photo)), safe_name(stem + suffix))

    return by_line(folder, ((photo.name, photo) for photo in photos), read)


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in SYSTEM_FILES
