"""The page's pictures, as ordinary files in a folder. Hidden subfolders hold all else, so there is no index to lose."""

import bisect
import contextlib
import datetime
import io
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from zimage import files
from zimage.pictures.metadata import IMAGE_SETTINGS, Record, peek_record
from zimage.pictures.reading import open_image
from zimage.request.inputs import InputImage
from zimage.serve.errors import ApiError

PAGE_SIZE = 48
THUMBNAIL_SIDE = 512
TRASH_SECONDS = 30 * 24 * 3600
FAVOURITES, TRASH, THUMBNAILS, SOURCES = ".favourites", ".trash", ".thumbnails", ".sources"
NAME = re.compile(r"[^./\\:\0][^/\\:\0]*\.png")


class Gallery:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with files.writing(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            for name in (FAVOURITES, TRASH, THUMBNAILS, SOURCES):
                (folder / name).mkdir(0o700, exist_ok=True)
            files.try_writing(folder / "picture.png", exact=False)
        self._details: dict[str, tuple[tuple[int, int], Record | None]] = {}

    def add(self, data: bytes, seed: int, sources: Iterable[InputImage]) -> str:
        """Names begin with the time, so that they sort by it. The `sources` are kept for drawing the picture again."""
        now = datetime.datetime.now(datetime.UTC)
        name = f"{now:%Y%m%d-%H%M%S-%f}-{seed}.png"
        with files.writing(self.folder):
            for source in sources:
                path = self.folder / SOURCES / source.sha256
                path.touch() if path.exists() else files.write_atomically(path, source.data or b"")
            files.write_atomically(self.folder / name, data)
        return name

    def page(self, search: str, only_favourites: bool, before: str | None) -> list[str]:
        """Returns the newest names that come before one. Only a search opens more files than it returns."""
        names = sorted(_pictures_in(self.folder))
        if only_favourites:
            favourites = set(os.listdir(self.folder / FAVOURITES))  # noqa: PTH208
            names = [name for name in names if name in favourites]
        words, found = search.casefold().split(), []
        for name in reversed(names[: bisect.bisect_left(names, before)] if before else names):
            if not words or all(word in self._text_of(name) for word in words):
                found.append(name)
            if len(found) == PAGE_SIZE:
                break
        return found

    def details(self, name: str) -> tuple[tuple[int, int], Record | None]:
        """Returns a picture's size and record."""
        if name not in self._details:
            self._details[name] = peek_record(self.folder / name)
        return self._details[name]

    def file(self, name: str, subfolder: str = "") -> Path:
        if not (NAME.fullmatch(name) and os.path.isfile(path := self.folder / subfolder / name)):
            raise ApiError("there is no such picture", status=404)
        return path

    def thumbnail(self, name: str) -> bytes:
        picture, path = self.file(name), self.folder / THUMBNAILS / name
        if path.exists() and path.stat().st_mtime >= picture.stat().st_mtime:
            return path.read_bytes()
        image = open_image(picture, name).convert("RGB")
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.save(buffer := io.BytesIO(), "JPEG", quality=88)
        files.write_to_cache(path, buffer.getvalue())
        return buffer.getvalue()

    def source(self, sha256: str) -> Path:
        if not (re.fullmatch("[0-9a-f]{64}", sha256) and (path := self.folder / SOURCES / sha256).exists()):
            raise ApiError("it was made from a photo or a mask that the gallery does not have", status=404)
        return path

    def is_favourite(self, name: str) -> bool:
        return (self.folder / FAVOURITES / name).exists()

    def set_favourite(self, name: str, favourite: bool) -> None:
        mark = self.folder / FAVOURITES / self.file(name).name
        mark.touch() if favourite else mark.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        self.file(name).replace(self.folder / TRASH / name).touch()
        (self.folder / THUMBNAILS / name).unlink(missing_ok=True)

    def restore(self, name: str) -> None:
        self.file(name, TRASH).replace(self.folder / name)

    def tidy(self) -> None:
        """Empties old trash, with the photos that only it needed. Reading every record also makes searches quick."""
        expired = time.time() - TRASH_SECONDS
        with contextlib.suppress(OSError):
            for name in _pictures_in(self.folder / TRASH):
                if (path := self.folder / TRASH / name).stat().st_mtime < expired:
                    path.unlink()
                    (self.folder / FAVOURITES / name).unlink(missing_ok=True)
            records = [self.details(name)[1] for name in _pictures_in(self.folder)]
            records += [peek_record(self.folder / TRASH / name)[1] for name in _pictures_in(self.folder / TRASH)]
            needed = {record[key]["sha256"] for record in records if record for key in IMAGE_SETTINGS if key in record}
            for path in (self.folder / SOURCES).iterdir():
                if path.name not in needed and path.stat().st_mtime < expired:
                    path.unlink()

    def _text_of(self, name: str) -> str:
        record = self.details(name)[1] or {}
        loras = (lora["name"] for lora in record.get("loras", []))
        return " ".join([name, record.get("prompt", ""), *loras]).casefold()


def _pictures_in(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if NAME.fullmatch(name) and name.isprintable()]  # noqa: PTH208
