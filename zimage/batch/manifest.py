"""A spreadsheet's own names for a batch's files, and a table of those with its other columns."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

from zimage import files
from zimage.errors import InputError
from zimage.request.kinds import shown

MANIFEST = "manifest.csv"
MAX_NAME_BYTES = 200
RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
# A spreadsheet would run a cell that starts so, or would drop the zeros or digits of such a number.
NOT_TEXT = re.compile(r"[=+\-@\t\r]|0\d+$|\d{12,}$")


def safe_name(typed: str) -> str:
    """Returns a name that stays in its folder, and that every system allows."""
    visible = "".join(c if c.isprintable() else "_" for c in unicodedata.normalize("NFC", typed))
    name = re.sub(r'[<>:"/\\|?*]', "_", visible).strip(". ")
    if not name or len(name.encode()) > MAX_NAME_BYTES:
        raise InputError(f"the filename {shown(typed)} is empty, or longer than {MAX_NAME_BYTES} bytes")
    return f"_{name}" if RESERVED_ON_WINDOWS.match(name) or name.startswith("-") else name


def check_manifest(folder: Path) -> None:
    path = folder / MANIFEST
    with files.writing(path):
        if path.exists() and not path.read_bytes().startswith(_table([{"picture": ""}]).split(b"\r")[0]):
            raise InputError(
                f"{path} was not written by zimage, and would be replaced; move it, or name another folder"
            )


def write_manifest(folder: Path, rows: Iterable[Mapping[str, str]]) -> None:
    with files.writing(folder / MANIFEST):
        files.write_atomically(folder / MANIFEST, _table(list(rows)))


def _table(rows: list[Mapping[str, str]]) -> bytes:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(map(_as_text, line) for line in lines)
    return text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the mark to know UTF-8.


def _as_text(cell: str) -> str:
    return f"'{cell}" if NOT_TEXT.match(cell) else cell
