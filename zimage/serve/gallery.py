"""The page's pictures, as ordinary files in a folder. Hidden subfolders hold all else, so there is no index to lose.

The user may keep other files in the folder and in its subfolders. Those are never replaced or removed.
"""

import bisect
import contextlib
import datetime
import hashlib
import itertools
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
from zimage.serve.thumbnails import small_copy

PAGE_SIZE = 48
THUMBNAIL_SIDE = 512
TRASH_SECONDS = 30 * 24 * 3600
FAVOURITES, TRASH, THUMBNAILS, SOURCES, QUEUE = ".favourites", ".trash", ".thumbnails", ".sources", ".queue"
PICTURE_NAME = re.compile(r"[^./\\:\0][^/\\:\0]*\.png")
# The gallery names its own pictures TIME-SEED.png, with a further number if that name is taken.
OWN_PICTURE_NAME = re.compile(r"\d{8}-\d{6}-\d{6}-(?P<seed>\d+)(-\d+)*\.png")
DATE_LENGTH = len("20270102")
THUMBNAIL_NAME = re.compile(r"zimage-[0-9a-f]{32}\.jpg")
SOURCE_NAME = re.compile("[0-9a-f]{64}")
Details = tuple[tuple[int, int], Record | None]


class Gallery:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with files.writing(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            for name in (FAVOURITES, TRASH, THUMBNAILS, SOURCES):
                (folder / name).mkdir(0o700, exist_ok=True)
            files.try_writing(folder / "picture.png", exact=False)
        self._details: dict[str, Details] = {}

    def add(self, picture: bytes | Path, seed: int, sources: Iterable[InputImage]) -> str:
        """Writes a picture, or moves its file here, and returns its name. The `sources` are kept for drawing it again.

        Names begin with the time, so that they sort by it.
        """
        now = datetime.datetime.now(datetime.UTC)
        with files.writing(self.folder):
            for source in sources:
                path = self.folder / SOURCES / source.sha256
                if path.exists():
                    path.touch()  # `tidy` spares a photo that was used lately.
                else:
                    files.write_atomically(path, source.data or b"", private=True)
            path = self.folder / f"{now:%Y%m%d-%H%M%S-%f}-{seed}.png"
            if isinstance(picture, Path):
                return files.move_without_replacing(picture, path).name
            return files.write_without_replacing(path, picture).name

    def remember(self, name: str, details: Details) -> None:
        """Keeps a picture's record in memory. With --no-metadata, that is the only place where it is."""
        self._details[self.version(name)] = details

    def page(self, search: str, only_favourites: bool, before: str | None) -> list[str]:
        """Returns one page of names, newest first, starting after `before`. Files are opened only for a search."""
        names = sorted(_names_in(self.folder))
        if before:
            names = names[: bisect.bisect_left(names, before)]
        if only_favourites:
            starred = set(_names_in(self.folder / FAVOURITES))
            names = [name for name in names if name in starred]
        matching = (name for name in reversed(names) if self.matches(name, search, only_favourites))
        return list(itertools.islice(matching, PAGE_SIZE))

    def matches(self, name: str, search: str, only_favourites: bool) -> bool:
        if only_favourites and not self.is_favourite(name):
            return False
        return all(self._has_word(name, word) for word in search.casefold().split())

    def details(self, name: str) -> Details:
        """Returns a picture's size and record."""
        key = self.version(name)
        if key not in self._details:
            self._details[key] = peek_record(self.folder / name)
        return self._details[key]

    def version(self, name: str) -> str:
        return _cache_key(self.folder / name)

    def has(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def file(self, name: str, subfolder: str = "") -> Path:
        path = self.folder / subfolder / name
        if not (PICTURE_NAME.fullmatch(name) and os.path.isfile(path)):
            raise ApiError("there is no such picture", status=404)
        return path

    def thumbnail(self, name: str) -> bytes:
        picture = self.file(name)
        cached = self._thumbnail_file(picture)
        with contextlib.suppress(FileNotFoundError):
            return cached.read_bytes()
        thumbnail = small_copy(open_image(picture, name), THUMBNAIL_SIDE)
        files.write_to_cache(cached, thumbnail)
        return thumbnail

    def source(self, sha256: str) -> Path:
        path = self.folder / SOURCES / sha256
        if not (SOURCE_NAME.fullmatch(sha256) and path.exists()):
            raise ApiError("it was made from a photo or a mask that the gallery does not have", status=404)
        return path

    def is_favourite(self, name: str) -> bool:
        return _is_empty_file(self._star_file(self.folder / name))

    def set_favourite(self, name: str, favourite: bool) -> None:
        picture = self.file(name)
        with files.writing(self.folder):
            if favourite:
                self._add_star(picture)
            else:
                self._remove_star(picture)
        if favourite and not self.is_favourite(name):
            raise ApiError(f"another file is at {FAVOURITES}/{name}, where the star would go; move it", status=409)

    def delete(self, name: str) -> str:
        """Moves a picture to the trash, and returns its name there."""
        picture = self.file(name)
        with files.writing(self.folder):
            self._thumbnail_file(picture).unlink(missing_ok=True)
            if _is_own(picture):
                picture.touch()  # Its time in the trash starts now.
            return self._move(picture, self.folder / TRASH)

    def restore(self, name_in_trash: str) -> str:
        """Moves a picture out of the trash, and returns its name in the gallery."""
        with files.writing(self.folder):
            return self._move(self.file(name_in_trash, TRASH), self.folder)

    def tidy(self) -> None:
        """Removes what the gallery wrote and no longer needs. Reading every record also makes searches quick."""
        for subfolder in (SOURCES, THUMBNAILS):
            files.remove_abandoned_drafts(self.folder / subfolder)
        with contextlib.suppress(OSError):
            self._remove_old_trash()
        with contextlib.suppress(OSError):
            self._remove_unused_thumbnails()

    def _remove_old_trash(self) -> None:
        """Removes our own pictures that were deleted long ago, and the photos that only they needed."""
        cutoff = time.time() - TRASH_SECONDS
        needed = _sources_of(map(self.details, _names_in(self.folder)))
        trash = set(_pictures_in(self.folder / TRASH))
        expired = {picture for picture in trash if _is_own(picture) and picture.stat().st_mtime < cutoff}
        needed |= _sources_of(map(peek_record, trash - expired))
        unneeded = _sources_of(map(peek_record, expired)) - needed
        for photo in (self.folder / SOURCES).iterdir():
            if photo.name in unneeded and photo.stat().st_mtime < cutoff and files.file_hash(photo) == photo.name:
                photo.unlink()
        for picture in expired:
            picture.unlink()
            self._remove_star(picture)

    def _remove_unused_thumbnails(self) -> None:
        in_use = set(map(self._thumbnail_file, _pictures_in(self.folder)))
        for path in (self.folder / THUMBNAILS).iterdir():
            # Earlier releases gave a thumbnail the name of its picture.
            is_thumbnail = THUMBNAIL_NAME.fullmatch(path.name) or OWN_PICTURE_NAME.fullmatch(path.name)
            if is_thumbnail and path not in in_use:
                path.unlink()

    def _move(self, picture: Path, folder: Path) -> str:
        """Moves a picture with its star, and returns its new name. That has a number added if the name was taken."""
        moved = files.move_without_replacing(picture, folder / picture.name)
        if self._remove_star(picture):
            self._add_star(moved)
        return moved.name

    def _star_file(self, picture: Path) -> Path:
        return self.folder / FAVOURITES / picture.relative_to(self.folder)

    def _add_star(self, picture: Path) -> None:
        star = self._star_file(picture)
        star.parent.mkdir(0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            star.touch(exist_ok=False)

    def _remove_star(self, picture: Path) -> bool:
        """Returns whether the picture had a star. A star is an empty file, so a file with content is the user's."""
        star = self._star_file(picture)
        if not _is_empty_file(star):
            return False
        star.unlink(missing_ok=True)
        return True

    def _thumbnail_file(self, picture: Path) -> Path:
        return self.folder / THUMBNAILS / f"zimage-{_cache_key(picture)}.jpg"

    def _has_word(self, name: str, word: str) -> bool:
        """A seed must match whole. The digits of the time in our own names count only from the start of the date."""
        record, own_name = self.details(name)[1] or {}, OWN_PICTURE_NAME.fullmatch(name)
        seed = own_name["seed"] if own_name else str(record.get("seed", ""))
        if word == seed or (own_name and len(word) >= DATE_LENGTH and name.startswith(word)):
            return True
        texts = [record.get("prompt", ""), *(lora["name"] for lora in record.get("loras", []))]
        return word in " ".join(texts if own_name else [name, *texts]).casefold()


def _names_in(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if PICTURE_NAME.fullmatch(name) and name.isprintable()]  # noqa: PTH208


def _pictures_in(folder: Path) -> list[Path]:
    return [folder / name for name in _names_in(folder)]


def _is_own(picture: Path) -> bool:
    return bool(OWN_PICTURE_NAME.fullmatch(picture.name)) and picture.is_file() and not picture.is_symlink()


def _is_empty_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0


def _cache_key(picture: Path) -> str:
    """Returns a key that changes when the picture is edited, or when another takes its name."""
    version = ""
    with contextlib.suppress(OSError):  # It may have been deleted since the folder was listed.
        status = picture.stat()
        version = f"{status.st_size}/{status.st_mtime_ns}"
    return hashlib.sha256(os.fsencode(f"{picture.name}/{version}")).hexdigest()[:32]


def _sources_of(pictures: Iterable[Details]) -> set[str]:
    """Returns the hashes of the photos, masks and control images that these pictures were made from."""
    return {record[key]["sha256"] for _, record in pictures if record for key in IMAGE_SETTINGS if key in record}
