"""A batch that an earlier release began goes on reading its masks as that release did.

Those releases did not record `mask_marks`, so the keys of their pictures lack it.
"""

import contextlib
from dataclasses import replace

from zimage.batch import version_1
from zimage.batch.folder import BatchFolder, Keys
from zimage.batch.rows import Line, Row, Rows
from zimage.engine import Engine
from zimage.errors import InputError
from zimage.pictures.metadata import Record
from zimage.pictures.reading import decode
from zimage.pictures.version_2 import guessed_marks
from zimage.request.lora_tags import with_tags_as_words
from zimage.request.request import MASK_BLUR, Request


class EarlierMasks:
    def __init__(self, engine: Engine, folder: BatchFolder, rows: Rows) -> None:
        self._engine, self._folder, self._keys = engine, folder, Keys()
        self._marks: dict[str, str] = {}
        """How each mask that has an earlier picture here was read, by its hash."""
        self._opaque: set[str] = set()
        if folder.found or folder.named:
            for line, row in rows:
                # A row's faults are reported later, when it is checked.
                with contextlib.suppress(InputError):
                    self._look_for(line, row)

    def continued(self, request: Request) -> Request:
        """Returns a row's request with its mask read as before, unless the row says otherwise."""
        marks = self._marks.get(request.mask.sha256) if request.mask else None
        if not (marks and _agrees(request, marks)):
            return request
        return _read_as(request, marks)

    def as_keyed(self, record: Record) -> Record:
        """Returns the record from which a picture's key is made."""
        marks = self._marks.get(record["mask"]["sha256"]) if "mask" in record else None
        is_read_as_before = marks and record.get("mask_marks") == marks and "mask_blur" not in record
        return _without_marks(record) if is_read_as_before else record

    def _look_for(self, line: Line, row: Row) -> None:
        given = row.request.mask
        if not given or given.sha256 in self._marks or given.sha256 in self._opaque:
            return
        mask = decode("mask", given)
        if mask.image.mode == "L":  # Every release reads an opaque mask alike.
            self._opaque.add(mask.sha256)
            return
        row = row._replace(request=with_tags_as_words(replace(row.request, mask=mask)))
        guess = guessed_marks(mask.image)
        if self._version_1_drew(line, row):
            self._marks[mask.sha256] = "white"
        elif self._version_2_drew(row, guess):
            self._marks[mask.sha256] = guess

    def _version_1_drew(self, line: Line, row: Row) -> bool:
        request = row.request
        if not _agrees(request, "white"):
            return False
        try:
            resolved = self._engine.prepare(_read_as(request, "white"), check_memory=False)
        except InputError:  # It refused a mask with no white, too.
            return False
        record, default_side = _without_marks(self._engine.record(resolved)), self._engine.description.default_size
        records = version_1.possible_records(record, request, resolved, default_side)
        return any(version_1.find_pictures(self._folder, [(line, row)], [records]).pictures)

    def _version_2_drew(self, row: Row, guess: str) -> bool:
        if not _agrees(row.request, guess):
            return False
        resolved = self._engine.prepare(_read_as(row.request, guess), check_memory=False)
        record = _without_marks(self._engine.record(resolved))
        return self._folder.has(record, row.first_seed, row.filename, self._keys)


def _agrees(request: Request, marks: str) -> bool:
    """Returns whether the request leaves its mask to be read with these marks, and with the earlier blur."""
    return request.mask_marks in (None, marks) and request.mask_blur in (None, MASK_BLUR)


def _read_as(request: Request, marks: str) -> Request:
    return replace(request, mask_marks=marks, mask_blur=MASK_BLUR)


def _without_marks(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "mask_marks"}
