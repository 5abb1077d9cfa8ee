"""The first sheet of an Excel workbook, as rows of text."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl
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
    rows = zip(_first_sheet(data, results=True), _first_sheet(data, results=False), strict=True)
    count = characters = 0
    for number, (results, formulas) in enumerate(rows, 1):
        if (count := count + len(results) + 1) > MAX_CELLS:
            raise InputError(f"{path} has more than {MAX_CELLS:,} cells, with the empty ones; split it, or save a CSV")
        characters += sum(len(cell.value) for cell in results if isinstance(cell.value, str))
        if characters > MAX_CHARACTERS:
            raise InputError(f"{path} has more than {MAX_CHARACTERS:,} characters; split it")
        cells = list(map(_text, results, formulas))
        if any(map(str.strip, cells)):
            yield number, cells


def _first_sheet(data: bytes, results: bool) -> Iterator[Any]:
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=results, keep_links=False)
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
            return sheet.iter_rows()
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
