"""Where a picture goes, and writing it there. It needs no torch, so a bad destination is refused at once."""

import contextlib
import errno
import io
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zimage import files
from zimage.errors import InputError, ZImageError

if TYPE_CHECKING:
    from PIL import Image

JPEG = {"format": "JPEG", "quality": 95}
FORMATS: dict[str, dict[str, Any]] = {
    # Run-length matching alone (zlib's Z_RLE) suits filtered photos, and is the quickest deflate.
    ".png": {"format": "PNG", "compress_level": 1, "compress_type": 3},
    ".jpg": JPEG,
    ".jpeg": JPEG,
    ".webp": {"format": "WEBP", "quality": 95},
}


def encode(picture: "Image.Image", suffix: str, metadata: bool = True, **changes: Any) -> bytes:
    from zimage.pictures import metadata as records

    options, buffer = FORMATS[suffix.lower()] | changes, io.BytesIO()
    options |= records.save_options(picture.info, options["format"]) if metadata else {}
    picture.save(buffer, icc_profile=picture.info.get("icc_profile"), **options)
    return buffer.getvalue()


def save_picture(picture: "Image.Image", path: str | Path, metadata: bool = True) -> Path:
    """As `picture.save(path)`, but whole or not at all, and with the record of how it was made."""
    if Path(path).expanduser().is_dir():
        raise InputError(f"{path} is a folder; name a file in it")
    return choose_destination(str(path), 1).save(picture, 0, metadata)


@dataclass(frozen=True)
class Destination:
    path: Path
    exact: bool
    """The user named this very file. Otherwise the seed is added to the name, and nothing is overwritten."""

    def save(self, picture: "Image.Image", seed: int, metadata: bool = True) -> Path:
        return self.write(encode(picture, self.path.suffix, metadata), seed)

    def write(self, data: bytes, seed: int) -> Path:
        with unwritable(self.path):
            if self.exact:
                files.write_atomically(self.path.resolve(), data)
                return self.path
            with files.draft(self.path.parent, data) as complete:
                return complete.replace(self._claim(seed))

    def _claim(self, seed: int) -> Path:
        """A free name. Creating it is the test, so two processes cannot take the same one."""
        for number in itertools.count(1):
            path = self.path.with_stem(f"{self.path.stem}-{seed}" + f"-{number}" * (number > 1))
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
        return path


def choose_destination(output: str | None, count: int, name: str = "zimage.png") -> Destination:
    """`output` is a file, a folder, or None for the current folder. It is tried now, before any picture is at stake."""
    path = Path(output or ".").expanduser()
    with unwritable(path):
        in_folder = path.is_dir() or (output or "").endswith(("/", os.sep))
    destination = Destination(path / name, False) if in_folder else Destination(path, count == 1)
    if destination.path.suffix.lower() not in FORMATS:
        raise InputError(f"the output {path} is no folder and has no known ending; end it in {', '.join(FORMATS)}")
    try_writing(destination.path, destination.exact, path)
    return destination


def try_writing(path: Path, exact: bool, named: Path | None = None) -> None:
    """To this very file, or else to its folder."""
    with unwritable(named or path):
        target = path.resolve() if exact else path
        if exact and target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise PermissionError(errno.EACCES, "it is read-only or not a plain file")
        with files.draft(target.parent, b""):
            pass


@contextlib.contextmanager
def unwritable(path: Path) -> Iterator[None]:
    try:
        yield
    except ZImageError:
        raise
    except OSError as error:
        cause = "the folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"cannot write to {path}: {cause}; name a writable place with -o") from error
