"""The page's queue on disk, so that a restart loses no prompt and draws no picture twice.

A prompt is the file `NAME.json`, and each picture that it still needs is a placeholder, `NAME.INDEX.png`. A finished
picture is written into its placeholder, which is then moved to the gallery. So one rename both saves the picture and
marks it as drawn, and no kill can come between the two.
"""

import contextlib
import itertools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from zimage import files
from zimage.pictures.metadata import BAD_RECORD
from zimage.request.request import Request

VERSION = 1
OWN_FILE = re.compile(r"(?P<name>\d{19}-[0-9a-f]{16})\.(?:json|(?P<index>\d+)\.png)")
log = logging.getLogger("zimage")


class Unfinished(NamedTuple):
    name: str
    request: Request
    pictures: int
    drawn: int


class QueueFiles:
    def __init__(self, parent: Path) -> None:
        """Servers may share a gallery, so each takes the first numbered folder that no other has locked."""
        with files.writing(parent):
            parent.mkdir(0o700, exist_ok=True)
            for number in itertools.count(1):
                self.folder = parent / str(number)
                self.folder.mkdir(0o700, exist_ok=True)
                self._lock = FileLock(self.folder / "zimage.lock", thread_local=False)
                with contextlib.suppress(Timeout):
                    self._lock.acquire(blocking=False)
                    break

    def close(self) -> None:
        self._lock.release()

    def add(self, name: str, request: Request, count: int) -> None:
        stored = {"version": VERSION, "request": request.to_json(), "count": count}
        with files.writing(self.folder):
            for index in range(count):
                self._placeholder(name, index).touch()
            files.write_atomically(self._request_file(name), json.dumps(stored).encode(), private=True)

    def fill(self, name: str, index: int, picture: bytes) -> Path:
        """Returns the picture's file, for the caller to move."""
        with files.writing(self.folder):
            files.write_atomically(self._placeholder(name, index), picture)
        return self._placeholder(name, index)

    def remove(self, name: str) -> None:
        with files.writing(self.folder):
            for path in [self._request_file(name), *self.folder.glob(f"{name}.*.png")]:
                path.unlink(missing_ok=True)

    def unfinished(self) -> Iterator[Unfinished]:
        """Yields what the last server left, oldest first. What was finished, or never accepted, is removed."""
        files.remove_abandoned_drafts(self.folder)
        needed: dict[str, list[int]] = defaultdict(list)
        for path in self.folder.iterdir():
            if match := OWN_FILE.fullmatch(path.name):
                needed[match["name"]] += [int(match["index"])] if match["index"] else []
        for name, indices in sorted(needed.items()):
            if not (indices and self._request_file(name).exists()):
                self.remove(name)
            elif unfinished := self._read(name, drawn=min(indices)):
                yield unfinished

    def _read(self, name: str, drawn: int) -> Unfinished | None:
        with contextlib.suppress(OSError, *BAD_RECORD):
            stored = json.loads(self._request_file(name).read_bytes())
            if stored["version"] == VERSION and drawn < stored["count"]:
                return Unfinished(name, Request.from_json(stored["request"]), stored["count"], drawn)
        log.warning("%s is damaged or of another version, so it is left out of the queue", self._request_file(name))
        return None

    def _request_file(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def _placeholder(self, name: str, index: int) -> Path:
        return self.folder / f"{name}.{index}.png"
