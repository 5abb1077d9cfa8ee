"""The files that `__name__` picks a line from. A name is looked up in a listing, and is never a path."""

import difflib
import fnmatch
import functools
import glob
import unicodedata
from pathlib import Path

from zimage.errors import InputError
from zimage.files import as_text, read_input
from zimage.request.folders import files_in
from zimage.request.kinds import shown
from zimage.request.wildcards.syntax import Line, Options, weight_at

MAX_BYTES = 16 << 20
MAX_LINES = 1_000_000


class WildcardFolder:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._options: dict[str, Options] = {}
        self._bytes_read = self._lines_read = 0

    def options(self, name: str) -> Options:
        if name not in self._options:
            lines = [line for file in self._files(name) for line in self._lines(file)]
            weights = [weight_at(line, 0) for line in lines]
            pairs = zip(lines, weights, strict=True)
            options = Options((weight, [Line(line[start:], name)]) for line, (weight, start) in pairs)
            if not options.items:
                raise InputError(f"the file of {shown(f'__{name}__')} has no line to pick; write one option a line")
            self._options[name] = options
        return self._options[name]

    @functools.cached_property
    def _listing(self) -> dict[str, Path]:
        assert self.path
        files = files_in(self.path, (".txt",))
        return {_plain(file.relative_to(self.path).with_suffix("").as_posix()): file for file in files}

    def _files(self, name: str) -> list[Path]:
        """`*` stands for any letters. A name that is not at the top is looked for in the subfolders."""
        if self.path is None:
            raise InputError(f"{shown(f'__{name}__')} needs the folder of its file; give --wildcards FOLDER")
        pattern = "*".join(map(glob.escape, _plain(name).removeprefix("**/").split("*")))
        names = fnmatch.filter(self._listing, pattern) or fnmatch.filter(self._listing, f"*/{pattern}")
        if not names:
            close = difflib.get_close_matches(_plain(name), self._listing, 1)
            way_out = f"the nearest is __{close[0]}__" if close else "check the name"
            raise InputError(f"{self.path} has no .txt file for {shown(f'__{name}__')}; {way_out}")
        return [self._listing[each] for each in sorted(names)]

    def _lines(self, file: Path) -> list[str]:
        data = read_input(file, MAX_BYTES)
        self._bytes_read += len(data)
        text = as_text(data, file)
        self._lines_read += text.count("\n")
        if self._bytes_read > MAX_BYTES or self._lines_read > MAX_LINES:
            raise InputError(
                f"the wildcards' files come to more than {MAX_BYTES >> 20} MiB or {MAX_LINES:,} lines; use fewer"
            )
        lines = map(str.strip, text.split("\n"))
        return [line for line in lines if line and not line.startswith("#")]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/").strip("/ ")
