"""From the cells of a row, under the names of their columns, to its request."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zimage.batch import column_names
from zimage.batch.column_names import column_named, plain, setting_of
from zimage.batch.rows import Row, safe_name
from zimage.batch.template import Template
from zimage.errors import InputError
from zimage.files import home_expanded
from zimage.request.dialects import FIELDS
from zimage.request.inputs import InputImage, parse_lora
from zimage.request.kinds import Text, shown
from zimage.request.request import Request

# The manifest has a cell for every row and column, though each JSON row may name other columns.
MAX_OTHER_COLUMNS = 1000
NOT_CALCULATED = "#NOT-CALCULATED"
FAILED_FORMULA = re.compile(rf"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!)|{NOT_CALCULATED}")
Cells = list[tuple[str, Any]]
"""The cells that are not empty, each with the name of its column."""


@dataclass(frozen=True)
class Layout:
    """What a command says about the columns of its file."""

    template: Template | None = None
    """With one, only the chosen columns are settings."""
    chosen: tuple[tuple[str, str], ...] = ()
    """Each is one of our columns, and the name that it has in the file."""
    hides_prompt: bool = False
    """Whether the cells that make up the prompt are kept out of the manifest."""

    @property
    def prompt_names(self) -> list[str]:
        return self.template.names if self.template else ["prompt"]

    @property
    def needed_names(self) -> list[str]:
        return [*self.prompt_names, *(name for _, name in self.chosen)]

    @staticmethod
    def parse(template: Template | None, choices: Sequence[str], hides_prompt: bool) -> "Layout":
        layout = Layout(template, tuple(map(_choice, choices)), hides_prompt)
        if not layout.needed_names:
            raise InputError(
                'with a file of prompts, `prompt` is a template over its columns, such as "a {Colour} mug"; '
                "name a column in it, or leave it out"
            )
        return layout


def _choice(typed: str) -> tuple[str, str]:
    """Reads `--column SETTING=NAME`. The name may be left out if it is the setting's."""
    setting, _, name = typed.partition("=")
    column = column_named(setting.removeprefix("--"))
    if column == "prompt":
        raise InputError('a template makes a column the prompt; in the place of --column, give -p "{NAME}"')
    if column is None:
        near = column_names.nearest_column(setting)
        way_out = f"try {near}=NAME" if near else "write SETTING=NAME, such as filename=SKU or width=Pixels"
        raise InputError(f"--column {shown(typed)} does not start with a setting; {way_out}")
    return column, name.strip() or setting


class RowReader:
    def __init__(self, folder: Path, base: Request, layout: Layout) -> None:
        self.folder, self.base, self.layout = folder, base, layout
        self.carried: dict[str, None] = {}
        """The names of the columns that are carried, in their order."""
        self.columns_of = functools.lru_cache(2 * MAX_OTHER_COLUMNS)(self._columns_of)
        self._is_carried = functools.lru_cache(2 * MAX_OTHER_COLUMNS)(self._carries)
        # Only its hash is kept, since the photos of a whole catalogue would not fit in memory.
        self._image = functools.cache(lambda name: InputImage.lazily(folder / home_expanded(name)))

    def __call__(self, cells: Cells) -> Row:
        settings: dict[str, Any] = {"prompt": self._filled(self.layout.template, cells)} if self.layout.template else {}
        others = {}
        for name, cell in cells:
            columns = self.columns_of(name)
            for column in columns:
                if setting_of(column) in settings:
                    raise InputError(f"{column} is set twice; keep one")
                settings[setting_of(column)] = self._value(column, _checked(name, cell))
            if self._is_carried(name):
                others[name.strip()] = _as_text(cell)
            if not (columns or self.layout.template):
                column_names.check_own_cell(name, _as_text(cell))
        self.carried |= dict.fromkeys(others)
        if len(self.carried) > MAX_OTHER_COLUMNS:
            raise InputError(f"the file has more than {MAX_OTHER_COLUMNS:,} columns that are not settings; remove some")
        if not settings.get("prompt"):
            raise InputError("it has no prompt")
        filename = settings.pop("filename", None)
        return Row(self.base.overridden(settings), filename, others)

    def mistakable_names(self) -> list[str]:
        """Returns the columns that were only carried, though a user could take them for settings."""
        used = set(map(plain, self.layout.needed_names))
        return [name for name in self.carried if plain(name) not in used and column_names.resembles_a_setting(name)]

    def _columns_of(self, name: str) -> Sequence[str]:
        """Returns our columns that the file's column of this name gives."""
        chosen = [column for column, own in self.layout.chosen if plain(own) == plain(name)]
        if chosen or self.layout.template:
            return chosen
        if column := column_named(name):
            return [column]
        column_names.check_own_name(name)
        return []

    def _carries(self, name: str) -> bool:
        if plain(name) in map(plain, self.layout.prompt_names):
            return not self.layout.hides_prompt and plain(name) != "prompt"
        # A SKU that is chosen as the filename is still a SKU.
        return column_named(name) not in self.columns_of(name)

    def _filled(self, template: Template, cells: Cells) -> str:
        by_name = {plain(name): cell for name, cell in cells}

        def cell_of(name: str) -> str:
            if text := _as_text(_checked(name, by_name.get(plain(name), ""))):
                return text
            raise InputError(f"the template needs {shown(name)}, which is empty; fill it in, or remove the row")

        return template.filled(cell_of)

    def _value(self, column: str, cell: Any) -> Any:
        if column in FIELDS:
            return FIELDS[column].parse(cell)
        if setting_of(column) == "loras":
            return tuple(parse_lora(text, self.folder) for text in _texts(column, cell) if text != "none")
        text = Text().check(column, str(cell) if type(cell) is int else cell)
        return safe_name(text) if column == "filename" else self._image(text)


def _checked(name: str, cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    if FAILED_FORMULA.fullmatch(cell.strip()):
        raise InputError(
            f"{shown(name)} is {cell.strip()}, a formula with no result; mend it in a spreadsheet, and save the file"
        )
    return cell.strip()


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell)


def _texts(column: str, cell: Any) -> list[str]:
    """In a cell, semicolons separate the LoRAs. In JSON they may also be a list."""
    parts = cell if isinstance(cell, list) else Text().check(column, cell).split(";")
    return [text for part in parts if (text := Text().check(column, part).strip())]
