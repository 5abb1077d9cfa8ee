"""Finds the pictures that format version 1 drew into a batch folder, so that such a batch still resumes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zimage.batch.folder import BatchFolder, Keys
from zimage.batch.rows import Rows
from zimage.pictures.fitting import working_size
from zimage.pictures.metadata import Record
from zimage.request.lora_tags import with_tags_as_words
from zimage.request.request import Request, in_whole_steps
from zimage.request.resolved import Resolved

NEW_KEYS = ("weights", "control_weights", "tags_as_words", "hires_tile", "mask_fit")
DEFAULT_STRENGTHS = {"strength": 0.6, "hires_strength": 0.35}


class Found(NamedTuple):
    pictures: list[Path | None]
    """For each row, its picture if version 1 drew it."""
    seed_offset: int
    """How much later version 1 started the rows' seeds."""
    drew_tags_as_words: bool
    """Whether one of those pictures has `<lora:...>` in its prompt."""

    def continued(self, request: Request) -> Request:
        """Returns a row's request, with its seed and its tags read as version 1 read them for this folder."""
        if self.seed_offset:
            request = replace(request, seed=(request.seed or 0) + self.seed_offset)
        return with_tags_as_words(request) if self.drew_tags_as_words else request


def possible_records(record: Record, request: Request, resolved: Resolved, default_side: int) -> list[Record]:
    """Returns what version 1 may have recorded of a request. It named the photos, and knew the model only by name."""
    old: Record = {key: value for key, value in record.items() if key not in NEW_KEYS} | {"version": 1}
    old |= {name: old[name] | {"name": Path(image.name).name} for name, image in resolved.images.items()}
    if resolved.init_image and resolved.hires:
        # It first redrew the photo at the model's size, as it did without `hires`.
        size = working_size(resolved.init_image.image.size, request.width, request.height, default_side**2)
        old["width"], old["height"] = size
        old["strength"] = DEFAULT_STRENGTHS["strength"] if request.strength is None else request.strength
    records = [old]
    # To keep its pictures, a user now types the rounded strength where version 1 recorded its default.
    for name, default in DEFAULT_STRENGTHS.items():
        rounded = in_whole_steps(default, old["steps"])
        if old.get(name) == rounded and rounded != default:
            records += [each | {name: default} for each in records]
    return records


def find_pictures(folder: BatchFolder, rows: Rows, records: Sequence[list[Record]]) -> Found:
    """`records` has, for each row, the records that version 1 may have made of it."""
    first_line, first_row = rows[0]
    offsets = [0]
    if first_row.under_text_header:
        # Version 1 drew the header as one more prompt, which took the first seeds.
        offsets.append(sum(line == first_line for line, _ in rows))
    attempts = {offset: _pictures(folder, rows, records, offset) for offset in offsets}
    offset = min(attempts, key=lambda offset: attempts[offset].count(None))
    drawn = (row.request for (_, row), picture in zip(rows, attempts[offset], strict=True) if picture)
    return Found(attempts[offset], offset, any(request.lora_tags for request in drawn))


def _pictures(folder: BatchFolder, rows: Rows, records: Sequence[list[Record]], seed_offset: int) -> list[Path | None]:
    keys = Keys()
    pictures: list[Path | None] = []
    for (_, row), candidates in zip(rows, records, strict=True):
        if row.filename:  # Version 1 had no such column.
            pictures.append(None)
            continue
        own_keys = [keys.next_for(record | {"seed": record["seed"] + seed_offset}) for record in candidates]
        pictures.append(next((folder.found[key] for key in own_keys if key in folder.found), None))
    return pictures
