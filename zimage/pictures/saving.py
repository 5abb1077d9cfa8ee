"""Where a picture goes, and writing it there."""

import os
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from zimage import files
from zimage.errors import InputError
from zimage.files import home_expanded
from zimage.pictures.encoding import SUFFIXES, Encoding


def save_picture(picture: Image.Image, path: str | Path, metadata: bool = True) -> Path:
    """Saves as `picture.save(path)` does, but whole or not at all, and with the record of how it was made."""
    if home_expanded(path).is_dir():
        raise InputError(f"{path} is a folder; name a file in it")
    destination = choose_destination(str(path), 1)
    return destination.write(Encoding(destination.path.suffix, metadata).encode(picture))


@dataclass(frozen=True)
class Destination:
    path: Path
    exact: bool = True
    """Whether to write exactly this file. If not, the seed is added to the name, and no file is ever replaced."""

    def write(self, data: bytes, seed: int = 0) -> Path:
        with files.writing(self.path):
            if self.exact:
                files.write_atomically(self.path.resolve(), data)
                return self.path
            return files.write_without_replacing(self.path.with_stem(f"{self.path.stem}-{seed}"), data)


def choose_destination(output: str | None, count: int, name: str = "zimage.png") -> Destination:
    """`output` is a file, a folder, or None for the current folder. It is checked now, so that no drawing is wasted."""
    path = home_expanded(output or ".")
    with files.writing(path):
        in_folder = path.is_dir() or (output or "").endswith(("/", os.sep))
    destination = Destination(path / name, exact=False) if in_folder else Destination(path, exact=count == 1)
    if destination.path.suffix.lower() not in SUFFIXES:
        raise InputError(f"the output {path} is neither a folder nor a picture file; end it in {', '.join(SUFFIXES)}")
    with files.writing(path):
        files.try_writing(destination.path, destination.exact)
    return destination
