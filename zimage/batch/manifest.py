"""manifest.csv, which lists a folder's pictures beside the prompt file's other columns.

People edit it, and several prompt files may share it. So it is merged, never written anew: a cell changes only if it
still holds what this prompt file gave it last time.
"""

import contextlib
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from zimage import files
from zimage.batch.folder import BatchFolder, set_aside
from zimage.batch.table import Cells, Table
from zimage.errors import InputError

MANIFEST = "manifest.csv"
PICTURE = "picture"
# No spreadsheet has more. Every row is filled up to the widest, so without a limit a small file could become huge.
MAX_COLUMNS = 16_384
Entry = Mapping[str, str]
"""The cells that a prompt file gives one picture, by column."""


def check_manifest(folder: BatchFolder, prompt_file: Path) -> None:
    """Refuses a manifest.csv that is not ours to change."""
    files.refuse_to_replace([folder.path / MANIFEST], [prompt_file])
    _read(folder)


def update_manifest(
    folder: BatchFolder, prompt_file: Path, entries: Sequence[Entry], renamed: Mapping[str, str]
) -> None:
    """`renamed` has the new name of each picture that was set aside. Its row goes with it."""
    path, history = folder.path / MANIFEST, _history_file(folder, prompt_file)
    table = _read(folder)
    before = table.to_bytes()
    previous = _read_history(history)
    for row in table.rows:
        if new_name := renamed.get(table.get(row, PICTURE)):
            table.set(row, PICTURE, new_name)
    _drop_superseded(table, entries, previous, folder.path)
    _merge(table, entries, previous)
    with files.writing(path):
        if table.to_bytes() != before:  # Otherwise it is left alone: Excel may have it open, and so locked.
            if table.encoding_was_guessed:
                set_aside(path)
            files.write_atomically(path.resolve(), table.to_bytes())
        files.write_atomically(history, json.dumps(entries).encode())


def _read(folder: BatchFolder) -> Table:
    path = folder.path / MANIFEST
    with files.writing(path):
        data = path.read_bytes() if path.exists() else b""
    if not data:
        return Table([PICTURE])
    table = Table.parse(data, PICTURE)
    if table is None:
        raise InputError(
            f"{path} is not a manifest of zimage's, whose first row names a column {PICTURE!r}; "
            "mend that row, move the file, or name another folder"
        )
    if table.width > MAX_COLUMNS:
        raise InputError(f"{path} has a row of {table.width:,} cells, and the limit is {MAX_COLUMNS:,}; mend that row")
    if table.rows and not any(folder.is_own_name(table.get(row, PICTURE)) for row in table.rows):
        raise InputError(f"{path} lists none of the pictures that zimage drew here; move it, or name another folder")
    return table


def _merge(table: Table, entries: Sequence[Entry], previous: Mapping[str, Entry]) -> None:
    rows_of: dict[str, list[Cells]] = defaultdict(list)
    for row in table.rows:
        rows_of[table.get(row, PICTURE)].append(row)
    for entry in entries:
        name = entry[PICTURE]
        if not _update_in_place(table, rows_of[name], previous.get(name, {}), entry):
            table.append(entry)


def _update_in_place(table: Table, rows: list[Cells], old: Entry, new: Entry) -> bool:
    """Applies what the prompt file has changed to one of a picture's rows. Returns False if that would lose a cell."""
    changes = {column: (old.get(column, ""), new.get(column, "")) for column in {**old, **new}}
    changes = {column: (was, now) for column, (was, now) in changes.items() if was != now}

    def differences(row: Cells) -> int:
        return sum(table.get(row, column) != value for column, value in new.items())

    for row in sorted(rows, key=differences):
        if all(table.get(row, column) in (was, now) for column, (was, now) in changes.items()):
            for column, (_, now) in changes.items():
                if table.get(row, column) != now:
                    table.set(row, column, now)
            return True
    return False


def _drop_superseded(table: Table, entries: Sequence[Entry], previous: Mapping[str, Entry], folder: Path) -> None:
    """A row that was edited before its picture was drawn gets another picture. Its cells would be listed twice."""
    current = {entry[PICTURE] for entry in entries}
    absent = {name for name in previous.keys() - current if not os.path.exists(folder / name)}
    still_given = {_carried_cells(entry.items()) for entry in entries}
    table.rows = [
        row
        for row in table.rows
        if table.get(row, PICTURE) not in absent or _carried_cells(table.items(row)) not in still_given
    ]


def _carried_cells(cells: Iterable[tuple[str, str]]) -> frozenset[tuple[str, str]]:
    return frozenset((column, value) for column, value in cells if value and column not in (PICTURE, "prompt"))


def _history_file(folder: BatchFolder, prompt_file: Path) -> Path:
    """Returns the file that holds the entries which this prompt file gave last time."""
    digest = hashlib.sha256(os.fsencode(prompt_file.resolve())).hexdigest()
    return folder.path / f".zimage-batch.{digest[:12]}.json"


def _read_history(path: Path) -> dict[str, Entry]:
    """Without a history, every cell counts as someone else's, and is kept."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return {entry[PICTURE]: entry for entry in json.loads(path.read_bytes())}
    return {}
