"""manifest.csv, which lists a folder's pictures beside the prompt file's other columns.

People edit it, and several prompt files may share it. So it is merged, never written anew: a cell changes only if it
still holds what this prompt file gave it last time. Only the columns of `FACTS` are always set.
"""

import contextlib
import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from zimage import files
from zimage.batch.folder import BatchFolder, has_picture, set_aside
from zimage.batch.table import Cells, Table
from zimage.errors import InputError
from zimage.notices import tell

MANIFEST = "manifest.csv"
PICTURE = "picture"
# A user's own column may well be named "state" or "photo".
STATE, SEED, PHOTO = FACTS = "picture_state", "picture_seed", "picture_photo"
# While a batch is drawn, at most this share of the time goes to writing the states.
STATES_SHARE = 0.02
# No spreadsheet has more. Every row is filled up to the widest, so without a limit a small file could become huge.
MAX_COLUMNS = 16_384
Entry = Mapping[str, str]
"""The cells of one picture, by column."""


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
    previous = _read_history(history) if history else {}
    given = [{column: cell for column, cell in entry.items() if column not in FACTS} for entry in entries]
    for row in table.rows:
        if new_name := renamed.get(table.get(row, PICTURE)):
            table.set(row, PICTURE, new_name)
    _drop_superseded(table, given, previous, folder.path)
    _merge(table, given, previous)
    by_picture = {entry[PICTURE]: entry for entry in entries}
    _set_states(table, folder, {*by_picture, *renamed.values()})
    for row in table.rows:
        entry = by_picture.get(table.get(row, PICTURE), {})
        for column in (SEED, PHOTO):
            if column in entry:
                table.set(row, column, entry[column])
    _write(table, before, path)
    if history:
        with files.writing(path):
            files.write_atomically(history, json.dumps(given).encode())


@contextlib.contextmanager
def following_states(folder: BatchFolder) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each picture. The states are written as the batch goes on, and when it stops."""
    next_time = 0.0

    def write() -> None:
        table = _read(folder)  # Someone may have edited it meanwhile.
        before = table.to_bytes()
        _set_states(table, folder)
        _write(table, before, folder.path / MANIFEST)

    def write_if_due() -> None:
        nonlocal next_time
        if (start := time.monotonic()) >= next_time:
            with contextlib.suppress(InputError):  # A spreadsheet may have the file locked, and drawing goes on.
                write()
            next_time = start + (time.monotonic() - start) / STATES_SHARE

    try:
        yield write_if_due
    finally:
        try:
            write()
        except InputError as error:
            tell(f"The manifest's states are out of date until the command is run again: {error}")


def _set_states(table: Table, folder: BatchFolder, new_names: Collection[str] = ()) -> None:
    with files.writing(folder.path):
        present = {path.name for path in folder.path.iterdir()}
        for row in table.rows:
            name = table.get(row, PICTURE)
            if name in new_names or folder.is_own_name(name) or (name and table.get(row, STATE)):
                table.set(row, STATE, "drawn" if name in present and has_picture(folder.path / name) else "not drawn")


def _write(table: Table, before: bytes, path: Path) -> None:
    if (data := table.to_bytes()) != before:  # Otherwise it is left alone: Excel may have it open, and so locked.
        with files.writing(path):
            if table.encoding_was_guessed:
                set_aside(path)
            files.write_atomically(path.resolve(), data)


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
    return frozenset((column, value) for column, value in cells if value and column not in (PICTURE, "prompt", *FACTS))


def _history_file(folder: BatchFolder, prompt_file: Path) -> Path | None:
    """Returns the file that holds the entries which this prompt file gave last time."""
    if prompt_file == files.STDIN:  # It may be another file each time.
        return None
    digest = hashlib.sha256(os.fsencode(prompt_file.resolve())).hexdigest()
    return folder.path / f".zimage-batch.{digest[:12]}.json"


def _read_history(path: Path) -> dict[str, Entry]:
    """Without a history, every cell counts as someone else's, and is kept."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return {entry[PICTURE]: entry for entry in json.loads(path.read_bytes())}
    return {}
