"""A file of prompts: one a line, or CSV or JSON Lines with settings for each row."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from zimage.errors import InputError
from zimage.request.dialects import FIELDS, Dialect
from zimage.request.request import Request
from zimage.request.seeds import MAX_PICTURES, consecutive_seeds

MAX_BYTES = 64 << 20
FAULTS_SHOWN = 10
JSON_SEPARATOR = re.compile(r"[\s,]*")
# Any other column is refused, since it may be a misspelt setting.
REMARKS = ("note", "notes", "remark", "remarks", "comment", "comments", "id")
# A line number and its request.
Row = tuple[int, Request]
Item = TypeVar("Item")
Result = TypeVar("Result")


def by_line(path: Path, rows: Iterable[tuple[int, Item]], check: Callable[[Item], Result]) -> list[tuple[int, Result]]:
    """Checks every row, so that all that is wrong can be mended at once."""
    results, faults = [], []
    for line, row in rows:
        try:
            results.append((line, check(row)))
        except InputError as error:
            faults.append(f"{path}, line {line}: {Dialect.COLUMNS.respell(str(error))}")
        if len(faults) > FAULTS_SHOWN:
            faults[-1] = "and more"
            break
        if len(results) > MAX_PICTURES:
            raise InputError(f"{path} has more than {MAX_PICTURES:,} prompts; split it")
    if faults:
        raise InputError("\n".join(faults))
    return results


def read_prompts(path: Path, base: Request) -> list[Row]:
    """Returns each row's line number, and `base` with the row's settings. A row that has no seed gets None."""
    text = _text(path)
    suffix = path.suffix.lower()
    base = replace(base, seed=None)
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    if suffix in (".csv", ".tsv") or _starts_with_header(text):
        rows = by_line(path, _table(path, text), lambda row: _request(base, row))
    elif suffix == ".json" and text.lstrip().startswith("["):
        rows = by_line(path, _json_array(path, text), lambda row: _request(base, _json_cells(row)))
    elif suffix in (".jsonl", ".ndjson", ".json"):
        rows = by_line(path, lines, lambda line: _request(base, _json_row(line)))
    else:
        rows = by_line(path, lines, lambda line: replace(base, prompt=line.strip()))
    if not rows:
        raise InputError(f"{path} has no prompts; write one a line")
    return rows


def _text(path: Path) -> str:
    way_out = "save it as UTF-8 text, or as CSV UTF-8"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB; split it")
        text = io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: it is not UTF-8; {way_out}") from None
    if "\0" in text or text.startswith("{\\rtf"):
        raise InputError(f"{path} is not plain UTF-8 text; {way_out}")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # Pasted text has them, unseen.


def _starts_with_header(text: str) -> bool:
    """A spreadsheet's "tab-delimited text" ends in .txt."""
    first_line = text.lstrip().partition("\n")[0]
    names = [name.strip(' "').lower() for name in re.split("[,;\t]", first_line)]
    return "prompt" in names and ("\t" in first_line or set(names) <= {*FIELDS, *REMARKS, ""})


def _column(name: str) -> str:
    column = re.sub(r"[\s-]+", "_", name.strip().lower())
    if column not in (*FIELDS, *REMARKS):
        raise InputError(f"{name[:40]!r} is not a setting; the columns are {', '.join(FIELDS)} and notes")
    return column


def _table(path: Path, text: str) -> Iterator[tuple[int, list[tuple[str, Any]]]]:
    """Spreadsheets part cells with a comma, a semicolon or a tab, by region. The header shows which."""
    header_line = next((line for line in text.split("\n") if line.strip()), "")
    reader = csv.reader(
        io.StringIO(text), delimiter=max(",;\t", key=header_line.count), skipinitialspace=True, strict=True
    )
    header, line = None, 1
    try:
        for cells in reader:
            if header is None and any(map(str.strip, cells)) and not cells[0].startswith("sep="):
                header = [name.strip() and _column(name) for name in cells]
                if "prompt" not in header:
                    raise InputError("the first row must name the columns, `prompt` among them")
            elif header and any(map(str.strip, cells)):
                names = header + [""] * (len(cells) - len(header))
                yield line, [(name, cell) for name, cell in zip(names, cells, strict=False) if cell.strip()]
            line = reader.line_num + 1
    except (csv.Error, InputError) as error:
        hint = "; look for a missing or stray quote" if isinstance(error, csv.Error) else ""
        raise InputError(f"{path}, line {line}: {error}{hint}") from None


def _json_row(line: str) -> list[tuple[str, Any]]:
    try:
        row = json.loads(line, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON ({getattr(error, 'msg', error)}); write one object a line") from None
    return _json_cells(row)


def _json_array(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yields each item, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    try:
        items = decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}); write an array, or one object a line") from None
    line, counted, end = 1, 0, text.index("[") + 1
    for item in items:
        start = JSON_SEPARATOR.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        counted, end = start, decoder.raw_decode(text, start)[1]
        yield line, item


def _json_cells(row: Any) -> list[tuple[str, Any]]:
    if not isinstance(row, tuple | str):
        raise InputError('it is not an object such as {"prompt": "a cat"}; write one a line')
    return [("prompt", row)] if isinstance(row, str) else [(_column(key), v) for key, v in row if v is not None]


def _request(base: Request, cells: list[tuple[str, Any]]) -> Request:
    settings: dict[str, Any] = {}
    for column, cell in cells:
        if not column:
            raise InputError(f"{cell[:40]!r} is in no column; put a prompt that has commas in double quotes")
        if column in REMARKS:
            continue
        name = FIELDS[column].setting.name
        if name in settings:
            raise InputError(f"{column} is set twice; keep one")
        settings[name] = FIELDS[column].parse(cell.strip() if isinstance(cell, str) else cell)
    if not settings.get("prompt"):
        raise InputError("it has no prompt")
    return base.overridden(settings)


class Seeded(NamedTuple):
    request: Request
    first_seed: int | None
    """It is the batch's, unless the row has a seed of its own."""


def with_seeds(path: Path, rows: list[Row], first_seed: int, count: int) -> list[tuple[int, Seeded]]:
    """Returns `count` pictures for each row. The seeds run on from the first, but for a row that has its own."""
    if len(rows) * count > MAX_PICTURES:
        raise InputError(f"that is {len(rows) * count:,} pictures, and the limit is {MAX_PICTURES:,}; split {path}")
    firsts = (
        (line, first_seed + index * count if request.seed is None else request.seed)
        for index, (line, request) in enumerate(rows)
    )
    seeds = by_line(path, firsts, lambda first: consecutive_seeds(first, count))
    return [
        (line, Seeded(replace(request, seed=seed), first_seed if request.seed is None else None))
        for (line, request), (_, own) in zip(rows, seeds, strict=True)
        for seed in own
    ]
