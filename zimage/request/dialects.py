"""What each front end calls the settings.

Lower layers mention a setting in backticks, as `steps`, `quant=int8` or `guidance>0`. The front end respells that.
"""

import contextlib
import enum
import re
from collections.abc import Iterator
from dataclasses import replace

from zimage.errors import ZImageError
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.request.settings import Setting, Spelling

SETTINGS = Request.settings() | ModelSpec.settings()
MENTION = re.compile(rf"`({'|'.join(SETTINGS)})(?:([=>])(\w+))?`")
# A row or a JSON body may set any word or number, under its flag's name or under diffusers'.
FIELDS = {
    spelling.name: spelling
    for each in Request.settings().values()
    if each.kind.is_plain
    for spelling in (each.as_field, each.as_argument)
}
PAGE_NAMES = {"init_image": "a photo", "mask": "a mask", "loras": "the list of LoRAs"}


class Dialect(enum.Enum):
    FLAGS = enum.auto()
    COLUMNS = enum.auto()
    PYTHON = enum.auto()
    API = enum.auto()
    PAGE = enum.auto()

    def spelling(self, setting: Setting) -> Spelling:
        if self == Dialect.PYTHON:
            return setting.as_argument
        if self == Dialect.PAGE and setting.name in Request.settings():
            words = setting.as_field.name.replace("_", " ").replace("cfg", "CFG")
            return replace(setting.as_field, name=PAGE_NAMES.get(setting.name, words))
        if self == Dialect.PAGE:
            return replace(setting.as_flag, name=f"the server's {setting.as_flag.name}")
        if self == Dialect.API and setting.name in Request.settings():
            return setting.as_argument if setting.flag_offset else setting.as_field
        if self == Dialect.COLUMNS and setting.as_field.name in FIELDS:
            return setting.as_field
        return setting.as_flag

    def respell(self, message: str) -> str:
        def spelled(mention: re.Match[str]) -> str:
            name, relation, value = mention.groups()
            spelling = self.spelling(SETTINGS[name])
            if relation == ">":
                return f"{spelling.name} above {int(value) + spelling.offset}"
            if relation == "=":
                return (
                    f"{spelling.name} {value}"
                    if self == Dialect.PAGE or spelling.name.startswith("-")
                    else f'{spelling.name}="{value}"'
                )
            return spelling.name

        return MENTION.sub(spelled, message)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Respells the errors that pass through. It also serves as a decorator."""
        try:
            yield
        except ZImageError as error:
            error.args = (self.respell(str(error)),)
            raise


def first_mentioned(message: str) -> Setting | None:
    mention = MENTION.search(message)
    return SETTINGS[mention[1]] if mention else None
