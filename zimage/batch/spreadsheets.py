"""Tables as people keep them: with titles above the header, columns with no name, and a total at the end."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from zimage.batch.column_names import plain
from zimage.batch.columns import NOT_CALCULATED, Cells, RowReader
from zimage.batch.rows import Rows, by_line, place
from zimage.errors import InputError
from zimage.notices import tell
from zimage.request.kinds import shown

# The header is among so many of the first rows that are not blank.
HEADER_ROWS = 50
NAMES_SHOWN = 20
TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
AMOUNT = re.compile(rf"[\d\s.,'%$€£¥+-]+|{NOT_CALCULATED}")
# A table that is copied from a chat or a web page often ends with this line.
END_OF_CODE = "```"
TableRow = tuple[int, list[str]]
"""The number of a row that is not blank, and its cells."""


def read_csv(path: Path, text: str, reader: RowReader) -> Rows:
    """Spreadsheets separate cells with a comma, a semicolon or a tab, by region. The header shows which."""
    openings = {delimiter: _opening(_csv_rows(path, text, delimiter, strict=False)) for delimiter in ",;\t"}
    needed = reader.layout.needed_names
    candidates = [(row, delimiter) for delimiter, rows in openings.items() for row in rows]
    if not candidates:
        return []
    header, delimiter = max(candidates, key=lambda candidate: _fitness(candidate[0], needed))
    if any(line < header[0] and not cells[0].startswith("sep=") for line, cells in openings[delimiter]):
        _tell_of_titles(path, header, needed)
    # A title may have any quotes, but below it a stray quote would join rows.
    rows = _csv_rows(path, text, delimiter, strict=True, first_line=header[0])
    return _read(path, next(rows), rows, reader, is_workbook=False)


def read_sheet(path: Path, rows: Iterator[TableRow], reader: RowReader) -> Rows:
    opening, needed = _opening(rows), reader.layout.needed_names
    if not opening:
        return []
    header = max(opening, key=lambda row: _fitness(row, needed))
    if above := opening.index(header):
        _tell_of_titles(path, header, needed)
    return _read(path, header, itertools.chain(opening[above + 1 :], rows), reader, is_workbook=True)


def _csv_rows(path: Path, text: str, delimiter: str, strict: bool, first_line: int = 1) -> Iterator[TableRow]:
    lines = itertools.islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != [END_OF_CODE]:
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if strict:
            raise InputError(f"{place(path, line)}: {error}; look for a missing or stray quote") from None


def _opening(rows: Iterator[TableRow]) -> list[TableRow]:
    return list(itertools.islice(rows, HEADER_ROWS))


def _missing(row: TableRow, needed: list[str]) -> list[str]:
    names = {plain(cell) for cell in row[1] if cell}
    return [name for name in needed if plain(name) not in names]


def _fitness(row: TableRow, needed: list[str]) -> tuple[int, int, int]:
    """The header is the first row that has the needed names. If none has, the likeliest one is shown in the error."""
    missing, width = len(_missing(row, needed)), sum(map(bool, row[1]))
    return (-missing, width, -row[0]) if missing else (0, -row[0], width)


def _tell_of_titles(path: Path, header: TableRow, needed: list[str]) -> None:
    if not _missing(header, needed):
        tell(f"{place(path, header[0])} names the columns, so what is above it is left out")


def _read(path: Path, header: TableRow, rows: Iterable[TableRow], reader: RowReader, is_workbook: bool) -> Rows:
    [(_, names)] = by_line(path, [(header[0], header)], lambda row: _names(row, reader, is_workbook))

    last = max(names)

    def named(cells: list[str]) -> Cells:
        filled = [(index, cell) for index, cell in enumerate(cells) if cell.strip()]
        # In text, a cell to the right of the header is most likely the rest of a prompt that has a comma.
        if not is_workbook and (stray := [cell for index, cell in filled if index > last]):
            raise InputError(
                f"{shown(stray[0])} is in no column; name its column, or put a prompt that has commas in double quotes"
            )
        return [(names.get(index) or f"column {index + 1}", cell) for index, cell in filled]

    if len(names) > 1:
        rows = _without_header(path, rows, header, reader)
    return by_line(path, _without_total(path, rows), lambda cells: reader(named(cells)))


def _names(header: TableRow, reader: RowReader, is_workbook: bool) -> dict[int, str]:
    """Returns the columns' names by their places. A name that comes again gets a number, so that no cell is lost."""
    names = {index: name.strip() for index, name in enumerate(header[1]) if name.strip()}
    needed = reader.layout.needed_names
    if missing := _missing(header, needed):
        found = ", ".join(map(shown, itertools.islice(names.values(), NAMES_SHOWN)))
        way_out = "check the name" if reader.layout.template else 'name one so, or give a template: -p "a {NAME}"'
        if is_workbook:
            way_out += ". Only the first sheet is read"
        raise InputError(f"no column is named {shown(missing[0])}, and this row has {found}; {way_out}")
    counts = Counter(map(plain, names.values()))
    if repeated := [name for name in needed if counts[plain(name)] > 1]:
        raise InputError(f"several columns are named {shown(repeated[0])}; rename all but one")
    seen: Counter[str] = Counter()
    for index, name in names.items():
        seen[name] += 1
        if not reader.columns_of(name) and seen[name] > 1:
            names[index] = f"{name} ({seen[name]})"
    return names


def _without_header(path: Path, rows: Iterable[TableRow], header: TableRow, reader: RowReader) -> Iterator[TableRow]:
    """A header comes again on each printed page, in files that were joined, and where it is two rows tall."""
    wanted = set(map(plain, reader.layout.needed_names))
    places = {index: plain(name) for index, name in enumerate(header[1]) if plain(name) in wanted}
    settings = {index for index, name in enumerate(header[1]) if reader.columns_of(name.strip())}

    def is_header(cells: list[str]) -> bool:
        has_names = all(at < len(cells) and plain(cells[at].lstrip("\ufeff")) == name for at, name in places.items())
        # No header has a number for a setting, so such a row is a picture whose prompt happens to be a column's name.
        return has_names and not any(AMOUNT.fullmatch(cell.strip()) for at, cell in enumerate(cells) if at in settings)

    for line, cells in rows:
        if is_header(cells):
            tell(f"{place(path, line)} repeats the header, so it is left out")
        else:
            yield line, cells


def _without_total(path: Path, rows: Iterable[TableRow]) -> Iterator[TableRow]:
    for line, cells in rows:
        filled = list(filter(None, map(str.strip, cells)))
        words = [cell for cell in filled if not AMOUNT.fullmatch(cell)]
        if len(filled) > len(words) == 1 and TOTAL.fullmatch(words[0]):
            tell(f"{place(path, line)} is a total, so it is left out")
        else:
            yield line, cells
