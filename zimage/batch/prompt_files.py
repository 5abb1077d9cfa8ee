"""A file of prompts: one a line, or CSV or JSON Lines with settings for each row."""

import csv
import difflib
import functools
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from zimage.errors import InputError
from zimage.files import STDIN, as_text, home_expanded, read_input
from zimage.pictures.encoding import SUFFIXES
from zimage.request.dialects import FIELDS, Dialect
from zimage.request.inputs import InputImage, parse_lora
from zimage.request.kinds import Text, shown
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.request.seeds import MAX_PICTURES

MAX_BYTES = 64 << 20
FAULTS_SHOWN = 10
# The manifest has a cell for every row and column, though each JSON row may name other columns.
MAX_OTHER_COLUMNS = 1000
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
JSON_SEPARATOR = re.compile(r"[\s,]*")
# Columns that name files, which are found from the folder of the file of prompts.
FILE_COLUMNS = {"image": "init_image", "photo": "init_image", "init_image": "init_image", "mask": "mask"}
FILE_COLUMNS |= {"control_image": "control_image", "lora": "loras", "loras": "loras"}
COLUMNS = (*FIELDS, *FILE_COLUMNS, "filename")
ALIASES = {"file_name": "filename", "negative": "negative_prompt", "cfg": "cfg_scale"}
# A column whose name is at least this similar to a setting's counts as a misspelling.
NEAR_MISS = 0.8
REMARKS = ("note", "notes", "remark", "remarks", "comment", "comments", "id")
MAX_NAME_BYTES = 200
RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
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


class Row(NamedTuple):
    request: Request
    filename: str | None = None
    others: Mapping[str, str] = {}
    """The cells of the columns that are not settings."""
    first_seed: int | None = None
    """The batch's first seed, once the row has been given a seed that follows from it."""
    under_text_header: bool = False
    """Whether the row is a line of a text file whose first line is just `prompt`."""


def read_prompts(path: Path, base: Request) -> list[tuple[int, Row]]:
    """Returns each row's line number, and `base` with the row's settings. A row that has no seed gets None."""
    text = _text(path)
    suffix = _format_of(text) if path == STDIN else path.suffix.lower()
    base = replace(base, seed=None)
    read_row = _RowReader(path.parent, base)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]

    def read_line(line: str) -> Row:
        return Row(replace(base, prompt=line.strip()))

    if suffix not in TABLE_SUFFIXES and lines and lines[0][1].strip(' "').lower() == "prompt":
        try:
            rows = by_line(path, _table(path, text), read_row)
        except InputError:
            # A spreadsheet quotes a prompt that has commas, but a person who types a list does not.
            rows = by_line(path, lines[1:], read_line)
        rows = [(line, row._replace(under_text_header=True)) for line, row in rows]
    elif suffix in TABLE_SUFFIXES or _starts_with_header(text):
        rows = by_line(path, _table(path, text), read_row)
    elif suffix in JSON_SUFFIXES and text.lstrip().startswith("["):
        rows = by_line(path, _json_array(path, text), lambda row: read_row(_json_cells(row)))
    elif suffix in JSON_SUFFIXES:
        rows = by_line(path, lines, lambda line: read_row(_json_row(line)))
    else:
        rows = by_line(path, lines, read_line)
    if not rows:
        raise InputError(f"{path} has no prompts; write one a line")
    return rows


def _text(path: Path) -> str:
    text = as_text(read_input(path, MAX_BYTES), path, "save it as UTF-8 text, or as CSV UTF-8")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # Pasted text often has these, and they look like spaces.


def _format_of(text: str) -> str:
    """Stdin has no ending to tell its format."""
    if re.match(r'\s*(\{\s*"|\[\s*[{"])', text):
        return ".json"
    names = [name.strip(' "').lower() for name in re.split("[,;\t]", text.lstrip().partition("\n")[0])]
    return ".csv" if "prompt" in names and len(names) > 1 else ".txt"


def _starts_with_header(text: str) -> bool:
    """A spreadsheet's "tab-delimited text" ends in .txt."""
    first_line = text.lstrip().partition("\n")[0]
    names = [name.strip(' "').lower() for name in re.split("[,;\t]", first_line)]
    return "prompt" in names and ("\t" in first_line or set(names) <= {*COLUMNS, *REMARKS, ""})


@functools.lru_cache(MAX_OTHER_COLUMNS)
def _column(name: str) -> str:
    """Returns a setting's column, or else the name as it is."""
    column = re.sub(r"[\s-]+", "_", name.strip().lower())
    column = ALIASES.get(column, column)
    if column in COLUMNS:
        return column
    if near := difflib.get_close_matches(column[:100], COLUMNS, 1, NEAR_MISS):
        raise InputError(f"{name[:40]!r} is not a setting, but is very like {near[0]}; correct it, or rename it")
    if column in ModelSpec.settings() and column != "variant":
        raise InputError(f"{name[:40]!r} cannot change from row to row; give it as a flag, or rename the column")
    return name.strip()


def _table(path: Path, text: str) -> Iterator[tuple[int, list[tuple[str, Any]]]]:
    """Spreadsheets separate cells with a comma, a semicolon or a tab, by region. The header shows which."""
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
                names = itertools.chain(header, itertools.repeat(""))
                yield line, [(name, cell) for cell, name in zip(cells, names, strict=False) if cell.strip()]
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
    if isinstance(row, str):
        return [("prompt", row)]
    return [(_column(key), value) for key, value in row if value is not None]


class _RowReader:
    def __init__(self, folder: Path, base: Request) -> None:
        self.folder, self.base = folder, base
        self.other_columns: set[str] = set()
        # Only its hash is kept, since the photos of a whole catalogue would not fit in memory.
        self.image = functools.cache(lambda name: InputImage.lazily(folder / home_expanded(name)))

    def __call__(self, cells: list[tuple[str, Any]]) -> Row:
        settings: dict[str, Any] = {}
        others = {}
        for column, cell in cells:
            if not column:
                raise InputError(f"{cell[:40]!r} is in no column; put a prompt that has commas in double quotes")
            if column not in COLUMNS:
                others[column] = cell if isinstance(cell, str) else json.dumps(cell)
                continue
            name = FIELDS[column].setting.name if column in FIELDS else FILE_COLUMNS.get(column, column)
            if name in settings:
                raise InputError(f"{column} is set twice; keep one")
            settings[name] = self._value(column, name, cell.strip() if isinstance(cell, str) else cell)
        self.other_columns.update(others)
        if len(self.other_columns) > MAX_OTHER_COLUMNS:
            raise InputError(f"the file has more than {MAX_OTHER_COLUMNS:,} columns that are not settings; remove some")
        if not settings.get("prompt"):
            raise InputError("it has no prompt")
        filename = settings.pop("filename", None)
        return Row(self.base.overridden(settings), filename, others)

    def _value(self, column: str, name: str, cell: Any) -> Any:
        if column in FIELDS:
            return FIELDS[column].parse(cell)
        if name == "loras":
            return tuple(parse_lora(text, self.folder) for text in _texts(column, cell) if text != "none")
        text = Text().check(column, str(cell) if type(cell) is int else cell)
        return _safe_name(text) if name == "filename" else self.image(text)


def _safe_name(typed: str) -> str:
    """Returns a name that stays in its folder, and that every system allows."""
    # Normalising a long run of accents takes quadratic time, and a name of that length is refused anyway.
    normal = unicodedata.normalize("NFC", typed) if len(typed) < 10 * MAX_NAME_BYTES else typed
    visible = "".join(c if c.isprintable() else "_" for c in normal)
    name = re.sub(r'[<>:"/\\|?*]', "_", visible).strip(". ")
    if not name or len(name.encode()) > MAX_NAME_BYTES:
        raise InputError(f"the filename {shown(typed)} is empty, or longer than {MAX_NAME_BYTES} bytes")
    return f"_{name}" if RESERVED_ON_WINDOWS.match(name) or name.startswith("-") else name


def _texts(column: str, cell: Any) -> list[str]:
    """In a cell, semicolons separate the LoRAs. In JSON they may also be a list."""
    parts = cell if isinstance(cell, list) else Text().check(column, cell).split(";")
    return [text for part in parts if (text := Text().check(column, part).strip())]


def with_seeds(path: Path, rows: list[tuple[int, Row]], first_seed: int, count: int) -> list[tuple[int, Row]]:
    """Returns `count` pictures for each row. Seeds count up from the first, except in rows with their own."""
    if len(rows) * count > MAX_PICTURES:
        raise InputError(f"that is {len(rows) * count:,} pictures, and the limit is {MAX_PICTURES:,}; split {path}")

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
    return [(line, row) for line, own in by_line(path, numbered, pictures) for row in own]
