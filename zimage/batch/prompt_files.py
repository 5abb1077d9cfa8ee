"""A file of prompts: one a line, or a workbook, CSV or JSON with settings for each row."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from zimage.batch.column_names import COLUMNS, plain
from zimage.batch.columns import Cells, Layout, RowReader
from zimage.batch.rows import WORKBOOK_SUFFIXES, Row, Rows, by_line
from zimage.batch.spreadsheets import HEADER_ROWS, read_csv, read_sheet
from zimage.errors import InputError
from zimage.files import STDIN, as_text, read_input
from zimage.notices import tell
from zimage.request.request import Request

MAX_BYTES = 64 << 20
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
JSON_SEPARATOR = re.compile(r"[\s,]*")
# Stdin has no ending, so these openings tell its format.
JSON_OPENING = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
ZIP_OPENING = b"PK\3\4"
REMARKS = ("note", "notes", "remark", "remarks", "comment", "comments", "id")


def read_prompts(path: Path, base: Request, layout: Layout | None = None) -> Rows:
    """Returns each row's line number, and `base` with the row's settings. A row that has no seed gets None."""
    reader = RowReader(path.parent, replace(base, seed=None), layout or Layout())
    rows = _rows(path, reader)
    if not rows:
        raise InputError(f"{path} has no prompts; write one a line")
    if names := reader.mistakable_names():
        tell(f"Only carried into the manifest: {', '.join(names)}. To make one a setting, give --column SETTING=NAME.")
    return rows


def _rows(path: Path, reader: RowReader) -> Rows:
    data, suffix = read_input(path, MAX_BYTES), path.suffix.lower()
    if suffix in OTHER_SPREADSHEETS:
        raise InputError(f"{path} is a kind of spreadsheet that zimage does not read; save it as .xlsx")
    if suffix in WORKBOOK_SUFFIXES or (path == STDIN and data.startswith(ZIP_OPENING)):
        from zimage.batch.workbook import workbook_rows  # openpyxl is slow to import.

        return read_sheet(path, workbook_rows(path, data), reader)
    text = as_text(data, path, "give the .xlsx workbook if there is one, or save it as CSV UTF-8 or UTF-8 text")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Pasted text often has these, and they look like spaces.
    if suffix in TABLE_SUFFIXES:
        return read_csv(path, text, reader)
    if suffix in JSON_SUFFIXES or (path == STDIN and JSON_OPENING.match(text)):
        return _read_json(path, text, reader)
    return _read_text(path, text, reader)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _read_text(path: Path, text: str, reader: RowReader) -> Rows:
    def read_line(line: str) -> Row:
        return reader([("prompt", line)])

    opening = [line for _, line in itertools.islice(_lines(text), HEADER_ROWS)]
    if {plain(name) for name in reader.layout.needed_names} != {"prompt"}:
        return read_csv(path, text, reader)
    if opening and opening[0].strip(' "').lower() == "prompt":
        try:
            rows = read_csv(path, text, reader)
        except InputError:
            # A spreadsheet quotes a prompt that has commas, but a person who types a list does not.
            rows = by_line(path, itertools.islice(_lines(text), 1, None), read_line)
        return [(line, row._replace(under_text_header=True)) for line, row in rows]
    if any(_is_header(line, path) for line in opening):
        return read_csv(path, text, reader)
    return by_line(path, _lines(text), read_line)


def _is_header(line: str, path: Path) -> bool:
    """A spreadsheet's "tab-delimited text" ends in .txt, and a program's CSV may come through stdin."""
    names = [name.strip(' "').lower() for name in re.split("[,;\t]", line)]
    is_from_a_program = "\t" in line or (path == STDIN and ", " not in line)
    return len(names) > 1 and "prompt" in names and (is_from_a_program or set(names) <= {*COLUMNS, *REMARKS, ""})


def _read_json(path: Path, text: str, reader: RowReader) -> Rows:
    seen: set[str] = set()

    def read(row: Any) -> Row:
        if not isinstance(row, tuple | str):
            raise InputError('it is not an object such as {"prompt": "a cat"}; write one a line')
        cells: Cells = [("prompt", row)] if isinstance(row, str) else list(row)
        seen.update(plain(name) for name, _ in cells)
        return reader([(name, value) for name, value in cells if value is not None])

    if text.lstrip().startswith("["):
        rows = by_line(path, _json_array(path, text), read)
    else:
        rows = by_line(path, _lines(text), lambda line: read(_json_line(line)))
    if rows and (absent := [name for _, name in reader.layout.chosen if plain(name) not in seen]):
        raise InputError(f"no row of {path} has {absent[0]!r}, which --column names; check the name")
    return rows


def _json_line(line: str) -> Any:
    try:
        return json.loads(line, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON ({getattr(error, 'msg', error)}); write one object a line") from None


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
