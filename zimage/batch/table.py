"""A CSV file that zimage wrote, and that a person or a spreadsheet may have saved again since."""

import codecs
import csv
import io
import itertools
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

# A spreadsheet runs a cell that starts like a formula, and drops a number's leading zeros or its last digits.
CHANGED_BY_SPREADSHEETS = re.compile(r"[=+\-@\t\r]|0\d+$|\d{12,}$")
# Excel's plain "CSV" is in the code page of the Windows that saved it. Elsewhere, Western Europe's is the best guess.
EXCEL_ENCODING = "mbcs" if sys.platform == "win32" else "cp1252"
Cells = list[str]


@dataclass
class Table:
    """Rows are lists, so that cells survive even in a column with no name, or with the name of another."""

    header: Cells
    rows: list[Cells] = field(default_factory=list)
    delimiter: str = ","
    encoding_was_guessed: bool = False

    def __post_init__(self) -> None:
        self._indices: dict[str, int] = {}
        for index, name in enumerate(self.header):
            self._indices.setdefault(_unescaped(name), index)

    @property
    def width(self) -> int:
        return max(map(len, [self.header, *self.rows]))

    @staticmethod
    def parse(data: bytes, column: str) -> "Table | None":
        """Returns None unless the first row has this column. Finding it shows which delimiter the file uses."""
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text, guessed = data.decode("utf-16" if is_utf16 else "utf-8-sig"), False
        except UnicodeDecodeError:
            text, guessed = data.decode(EXCEL_ENCODING, "replace"), True
        text = re.sub(r"^sep=.\r?\n", "", text)
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            header = next(reader, [])
            if column in header:
                return Table(header, list(reader), delimiter, guessed)
        return None

    def to_bytes(self) -> bytes:
        lines, width = [self.header, *self.rows], self.width
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows(_padded(line, width) for line in lines)
        return text.getvalue().encode("utf-8-sig", "replace")  # Excel recognises UTF-8 only by its byte order mark.

    def get(self, row: Cells, column: str) -> str:
        index = self._indices.get(column)
        return _unescaped(row[index]) if index is not None and index < len(row) else ""

    def items(self, row: Cells) -> list[tuple[str, str]]:
        """Returns each cell with the name of its column."""
        pairs = itertools.zip_longest(self.header, row, fillvalue="")
        return [(_unescaped(column), _unescaped(cell)) for column, cell in pairs]

    def set(self, row: Cells, column: str, value: str) -> None:
        index = self._indices.get(column)
        if index is None:
            index = self._indices[column] = self.width
            self.header = [*_padded(self.header, index), _escaped(column)]
        row += [""] * (index + 1 - len(row))
        row[index] = _escaped(value)

    def append(self, cells: Mapping[str, str]) -> None:
        row: Cells = []
        for column, value in cells.items():
            self.set(row, column, value)
        self.rows.append(row)


def _padded(cells: Cells, width: int) -> Cells:
    return cells + [""] * (width - len(cells))


def _escaped(value: str) -> str:
    """An apostrophe makes a spreadsheet keep the cell as text."""
    return f"'{value}" if CHANGED_BY_SPREADSHEETS.match(value) else value


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and CHANGED_BY_SPREADSHEETS.match(cell[1:]) else cell
