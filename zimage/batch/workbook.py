"""The first sheet of an Excel workbook, as rows of text."""

import datetime
import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import column_index_from_string
from openpyxl.utils.escape import unescape

from zimage.batch.columns import NOT_CALCULATED
from zimage.batch.spreadsheets import TableRow
from zimage.errors import InputError

MAX_UNPACKED_BYTES = 128 << 20
# Empty cells count too, since each row is filled up to its last cell, and the rows between others are made up.
MAX_CELLS = 5_000_000
# Many cells can share one long text, which the file holds only once.
MAX_CHARACTERS = 64_000_000
# A number format such as 0000, 0.00 or 0%.
PLAIN_FORMAT = re.compile(r"(?P<whole>0{1,30})(?:\.(?P<decimals>0{1,30}))?(?P<percent>%?)")
MERGED_RANGE = re.compile(rb"""<(?:\w{1,9}:)?mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})""")


def workbook_rows(path: Path, data: bytes) -> Iterator[TableRow]:
    try:
        # openpyxl warns of each feature that it could not write back.
        with warnings.catch_warnings(action="ignore"):
            return iter(list(_rows(path, _unpacked(path, data))))
    except InputError:
        raise
    except Exception as error:  # For a damaged file, openpyxl passes on whatever its parts raise.
        cause = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise InputError(f"cannot read {path} as a workbook ({cause}); save it as .xlsx, with no password") from None


def _unpacked(path: Path, data: bytes) -> bytes:
    """Returns the archive without compression. No part can then be larger than it claims."""
    with zipfile.ZipFile(io.BytesIO(data)) as packed, zipfile.ZipFile(result := io.BytesIO(), "w") as unpacked:
        if sum(part.file_size for part in packed.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB; split it, or save a CSV")
        for part in packed.infolist():
            if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("no spreadsheet compresses it in this way")
            with packed.open(part) as content:
                unpacked.writestr(part.filename, content.read(part.file_size))
    return result.getvalue()


def _rows(path: Path, data: bytes) -> Iterator[TableRow]:
    # openpyxl gives either the results or the formulas, and only both show that a result is missing.
    sheet = _first_sheet(data, results=True)
    rows = zip(sheet.iter_rows(), _first_sheet(data, results=False).iter_rows(), strict=True)
    merged = MergedCells(sheet)
    count = characters = 0
    for number, (results, formulas) in enumerate(rows, 1):
        if (count := count + len(results) + 1) > MAX_CELLS:
            raise InputError(f"{path} has more than {MAX_CELLS:,} cells, with the empty ones; split it, or save a CSV")
        characters += sum(len(cell.value) for cell in results if isinstance(cell.value, str))
        if characters > MAX_CHARACTERS:
            raise InputError(f"{path} has more than {MAX_CHARACTERS:,} characters; split it")
        cells = list(map(_text, results, formulas))
        if any(map(str.strip, cells)):
            repeated = merged.fill(number, cells)
            count += len(cells) - len(results) + len(repeated)
            characters += sum(map(len, repeated))
            yield number, cells


class MergedCells:
    """A cell that is merged over several rows is saved only in the first, but a reader sees it in each."""

    def __init__(self, sheet: Any) -> None:
        self.starts: dict[int, dict[int, int]] = defaultdict(dict)
        """For each first row and column, the last row."""
        # openpyxl itself lists merged cells only if it holds the whole sheet in memory.
        with sheet._get_source() as source:  # noqa: SLF001
            for column, first, last in MERGED_RANGE.findall(source.read()):
                self.starts[int(first)][column_index_from_string(column.decode()) - 1] = int(last)
        self.reaching_down: dict[int, tuple[int, str]] = {}
        """For each column, the last row and the text."""

    def fill(self, row: int, cells: list[str]) -> list[str]:
        """Puts the texts from above into a row's cells, and returns them. The rows must come in order."""
        self.reaching_down = {column: each for column, each in self.reaching_down.items() if each[0] >= row}
        repeated = [text for _, text in self.reaching_down.values()]
        for column, (_, text) in self.reaching_down.items():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = text
        for column, last_row in self.starts.get(row, {}).items():
            if column < len(cells):
                self.reaching_down[column] = last_row, cells[column]
        return repeated


def _first_sheet(data: bytes, results: bool) -> Any:
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=results, keep_links=False)
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
            return sheet
    raise ValueError("it shows no sheet")


def _text(cell: Any, formula: Any) -> str:
    value = cell.value
    if value is None:
        # A formula whose result is empty text has the type of text.
        return NOT_CALCULATED if formula.data_type == "f" and cell.data_type == "n" else ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    is_a_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return str(value.date() if is_a_day else value)


def _number(value: float, number_format: str) -> str:
    """It gets the zeros that the sheet shows, as in 0042 or 12.50, but is never rounded."""
    style = PLAIN_FORMAT.fullmatch(number_format)
    if style and style["percent"]:
        value *= 100
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"  # Spreadsheets keep 15 digits.
    if not style or "e" in digits:
        return digits
    whole, _, decimals = digits.partition(".")
    decimals = decimals.ljust(len(style["decimals"] or ""), "0")
    return whole.zfill(len(style["whole"])) + (f".{decimals}" if decimals else "") + style["percent"]
