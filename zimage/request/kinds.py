"""The kinds of value that a setting can have. Each checks a Python value, and parses what a person typed.

`name` is the setting as an error calls it. A front end spells a name in backticks for its own user.
"""

import errno
import itertools
import numbers
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zimage.errors import InputError
from zimage.files import home_expanded

SIZE_MULTIPLE = 16
MAX_SIZE = 8192  # The published model's positions end here.
MAX_STEPS = 1000
MAX_PROMPT_CHARACTERS = 100_000  # This is far past the model's tokens, and only keeps the refusal quick.
# Spreadsheets write whole numbers with a decimal part, and in many regions with a decimal comma.
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,30})(?:[.,]00?)?")
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def shown(value: object) -> str:
    """Returns the start of a user's value, for a message."""
    return repr(str(value)[:40])


class Kind:
    metavar = "TEXT"
    is_plain = True
    """Whether a value is words or numbers, which name no file."""
    repeats = False
    """Whether its flag may be given several times. `parse` then gets a list."""

    def check(self, name: str, value: Any) -> Any:
        """Returns the value in its usual type, or raises an InputError."""
        return value

    def parse(self, name: str, typed: Any) -> Any:
        """Reads a flag's value, a cell or a JSON value, and checks it."""
        return self.check(name, typed)

    def to_json(self, value: Any) -> Any:
        """Returns what `from_json` reads."""
        return value

    def from_json(self, value: Any) -> Any:
        return value


@dataclass(frozen=True)
class Text(Kind):
    metavar: str = "TEXT"
    max_characters: int = MAX_PROMPT_CHARACTERS

    def check(self, name: str, value: Any) -> str:
        if not isinstance(value, str):
            raise InputError(f"{name} must be a string, not {type(value).__name__}")
        if len(value) > self.max_characters:
            raise InputError(
                f"{name} has {len(value):,} characters, and the limit is {self.max_characters:,}; shorten it"
            )
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"character {error.start + 1} of {name} is not valid text; give it as UTF-8") from None
        return value


@dataclass(frozen=True)
class Choice(Kind):
    titles: Mapping[str, str]
    """Each value, with what other programs call it."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Further names that a person may type, each with its value."""

    @staticmethod
    def of(values: Iterable[str]) -> "Choice":
        return Choice({value: value for value in values})

    @property
    def metavar(self) -> str:  # type: ignore[override]
        return "|".join(self.titles)

    def check(self, name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in self.titles:
            raise InputError(f"{name} {shown(value)} is not known; try one of {', '.join(self.titles)}")
        return str(value)

    def parse(self, name: str, typed: Any) -> str:
        by_title = {title.lower(): value for value, title in self.titles.items()}
        text = str(typed).strip().lower()
        return self.check(name, by_title.get(text, self.aliases.get(text, text)))


class Switch(Kind):
    """Its flag takes no value, and has a twin that starts with --no-."""

    def check(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool):
            raise InputError(f"{name} {shown(value)} is neither true nor false")
        return value

    def parse(self, name: str, typed: Any) -> bool:
        return self.check(name, TRUTHS.get(str(typed).strip().lower(), typed))


@dataclass(frozen=True)
class Integer(Kind):
    min: int
    max: int
    advice: str = "try leaving it out"
    metavar = "N"

    def check(self, name: str, value: Any) -> int:
        try:
            whole = operator.index(value)
        except TypeError:
            raise InputError(f"{name} {value!r} is not an integer; convert it with int()") from None
        if fault := self.fault(whole):
            raise InputError(f"{name} {whole} {fault}")
        return whole

    def fault(self, value: int) -> str | None:
        return None if self.min <= value <= self.max else f"is not from {self.min} to {self.max}; {self.advice}"

    def parse(self, name: str, typed: Any) -> int:
        if not (match := WHOLE_NUMBER.fullmatch(str(typed).strip())):
            raise InputError(f"{name} {shown(typed)} is not a whole number in plain digits")
        return self.check(name, int(match[1]))


@dataclass(frozen=True)
class Size(Integer):
    min: int = SIZE_MULTIPLE
    max: int = MAX_SIZE
    metavar = "PIXELS"

    def fault(self, value: int) -> str | None:
        if value < self.min:
            return f"is below the least size; try {self.min} or more, such as 1024"
        return f"is past the limit of {self.max}; try {self.max} or less" if value > self.max else None


class Margins(Kind):
    metavar = "LEFT,TOP,RIGHT,BOTTOM"
    margin = Integer(0, MAX_SIZE, "give pixels")

    def check(self, name: str, value: Any) -> tuple[int, ...]:
        given = value if isinstance(value, list | tuple) else ()
        if len(given) != 4 or not any(margins := tuple(self.margin.check(name, each) for each in given)):
            raise InputError(
                f"{name} must be the pixels to add on the left, top, right and bottom, such as 256,0,256,0"
            )
        return margins

    def parse(self, name: str, typed: Any) -> tuple[int, ...]:
        return self.check(name, [self.margin.parse(name, word) for word in _words(typed)])


def _words(typed: Any) -> list[str]:
    return str(typed).strip("[]() ").replace(",", " ").split()


@dataclass(frozen=True)
class Number(Kind):
    min: float
    max: float
    advice: str = "try leaving it out"
    metavar: str = "X"

    def check(self, name: str, value: Any) -> float:
        if not (isinstance(value, numbers.Real) and self.min <= float(value) <= self.max):
            raise InputError(f"{name} {value!r} is not a number from {self.min} to {self.max}; {self.advice}")
        return float(value)

    def parse(self, name: str, typed: Any) -> float:
        if not NUMBER.fullmatch(text := str(typed).strip()):
            raise InputError(f"{name} {shown(typed)} is not a number")
        return self.check(name, float(text.replace(",", ".")))


class Sigmas(Kind):
    metavar = "1,0.5,..."
    level = Number(0, 1, "start at 1")

    def check(self, name: str, value: Any) -> tuple[float, ...]:
        sigmas = [self.level.check(name, sigma) for sigma in itertools.islice(value, MAX_STEPS + 2)]
        if sigmas[-1:] == [0]:
            sigmas.pop()
        if not 0 < len(sigmas) <= MAX_STEPS or any(a <= b for a, b in itertools.pairwise([*sigmas, 0])):
            raise InputError(f"{name} must be 1 to {MAX_STEPS} numbers that fall towards 0, such as 1, 0.75, 0.5, 0.25")
        return tuple(sigmas)

    def parse(self, name: str, typed: Any) -> tuple[float, ...]:
        words = _words(typed)
        if not all(map(NUMBER.fullmatch, words)):
            raise InputError(f"{name} {shown(typed)} is not a list of numbers, such as 1,0.75,0.5,0.25")
        return self.check(name, map(float, words))


@dataclass(frozen=True)
class File(Kind):
    metavar: str = "FILE"
    is_plain = False

    def check(self, name: str, value: Any) -> Path:
        path = home_expanded(value)
        try:
            path.stat()
        except OSError as error:  # A file that is missing may still be found by its name, or be downloaded.
            if error.errno == errno.ENAMETOOLONG:
                raise InputError(f"{name} {shown(value)} is longer than any path can be; check it") from None
        return path

    def to_json(self, value: Path) -> str:
        return str(value.absolute())
