"""The rows of a batch, whether they come from a file of prompts or from a folder of photos."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from zimage.errors import InputError
from zimage.pictures.encoding import SUFFIXES, Encoding
from zimage.request.dialects import Dialect
from zimage.request.kinds import shown
from zimage.request.request import Request
from zimage.request.seeds import MAX_PICTURES

FAULTS_SHOWN = 10
MAX_NAME_BYTES = 200
RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
Item = TypeVar("Item")
Result = TypeVar("Result")
Line = int | str
"""Where a row is: the number of its line in a file, or the name of its photo in a folder."""


class Row(NamedTuple):
    request: Request
    filename: str | None = None
    others: Mapping[str, str] = {}
    """The cells that are carried into the manifest."""
    first_seed: int | None = None
    """The batch's first seed, once the row has been given a seed that follows from it."""
    under_text_header: bool = False
    """Whether the row is a line of a text file whose first line is just `prompt`."""
    unexpanded: Request | None = None
    """The request before its wildcards were expanded, if it had any."""


Rows = list[tuple[Line, Row]]


def place(source: Path, line: Line) -> str:
    """Returns how a message names a row."""
    if isinstance(line, str):
        return str(source / line)
    return f"{source}, {'row' if source.suffix.lower() in WORKBOOK_SUFFIXES else 'line'} {line}"


def by_line(
    source: Path, rows: Iterable[tuple[Line, Item]], check: Callable[[Item], Result]
) -> list[tuple[Line, Result]]:
    """Checks every row, so that all that is wrong can be mended at once."""
    results, faults = [], []
    for line, row in rows:
        try:
            results.append((line, check(row)))
        except InputError as error:
            where, fault = place(source, line), Dialect.COLUMNS.respell(str(error))
            faults.append(fault if fault.startswith(where) else f"{where}: {fault}")
        if len(faults) > FAULTS_SHOWN:
            faults[-1] = "and more"
            break
        if len(results) > MAX_PICTURES:
            raise InputError(f"{source} has more than {MAX_PICTURES:,} rows; split it")
    if faults:
        raise InputError("\n".join(faults))
    return results


def safe_name(typed: str) -> str:
    """Returns a name that stays in its folder, and that every system allows."""
    # Normalising a long run of accents takes quadratic time, and a name of that length is refused anyway.
    normal = unicodedata.normalize("NFC", typed) if len(typed) < 10 * MAX_NAME_BYTES else typed
    visible = "".join(c if c.isprintable() else "_" for c in normal)
    name = re.sub(r'[<>:"/\\|?*]', "_", visible).strip(". ")
    if not name or len(name.encode()) > MAX_NAME_BYTES:
        raise InputError(f"the filename {shown(typed)} is empty, or longer than {MAX_NAME_BYTES} bytes")
    return f"_{name}" if RESERVED_ON_WINDOWS.match(name) or name.startswith("-") else name


def with_suffix(filename: str, suffix: str) -> str:
    """Returns a row's filename with the batch's ending, which the row may have given already."""
    own = Path(filename).suffix.lower()
    if own in SUFFIXES and Encoding(own).container != Encoding(suffix).container:
        raise InputError(f"{filename} is not a {suffix} file like the others; give them all one ending")
    return filename if own in SUFFIXES else filename + suffix


def with_seeds(source: Path, rows: Rows, first_seed: int, count: int) -> Rows:
    """Returns `count` pictures for each row. Seeds count up from the first, except in rows with their own."""
    if len(rows) * count > MAX_PICTURES:
        raise InputError(f"that is {len(rows) * count:,} pictures, and the limit is {MAX_PICTURES:,}; split {source}")

    def pictures(numbered: tuple[int, Row]) -> list[Row]:
        index, row = numbered
        if row.request.seed is None:
            row = row._replace(request=replace(row.request, seed=first_seed + index * count), first_seed=first_seed)
        name = Path(row.filename or "unnamed")
        stem, suffix = (name.stem, name.suffix) if name.suffix.lower() in SUFFIXES else (name.name, "")
        names = [row.filename] * count
        if row.filename and count > 1:
            names = [f"{stem}-{number}{suffix}" for number in range(1, count + 1)]
        return [row._replace(request=row.request.nth(n), filename=own) for n, own in enumerate(names)]

    numbered = ((line, (index, row)) for index, (line, row) in enumerate(rows))
    return [(line, row) for line, own in by_line(source, numbered, pictures) for row in own]
