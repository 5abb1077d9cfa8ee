"""What a tool's table can say of a field. Its keys are the fields' names, in which `*` stands for any text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from zimage.errors import InputError
from zimage.pictures.other_tools.recipe import Recipe
from zimage.request.kinds import NUMBER, shown

MAX_FIELDS = 1000
MAX_PATH_CHARACTERS = 300
MAX_DEPTH = 4


class Rule:
    def apply(self, recipe: Recipe, name: str, value: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Sets(Rule):
    """The field is one of our settings."""

    setting: str

    def apply(self, recipe: Recipe, name: str, value: Any) -> None:
        recipe.set(self.setting, value)


@dataclass(frozen=True)
class NamesFile(Rule):
    """The field names one of the model's files, or is empty."""

    setting: str

    def apply(self, recipe: Recipe, name: str, value: Any) -> None:
        if value:
            recipe.set_file(self.setting, value)


class ReadByModule(Rule):
    """The field is honoured, but needs more than a table can say. The tool's module reads it."""

    def apply(self, recipe: Recipe, name: str, value: Any) -> None:
        pass


class NoEffect(Rule):
    """The field only describes the picture, or Z-Image does not use it."""

    def apply(self, recipe: Recipe, name: str, value: Any) -> None:
        recipe.passed_over.add(name)


class Only(Rule):
    """The field changes nothing at these values, and is refused at any other."""

    def __init__(self, *neutral: Any) -> None:
        self.neutral = neutral

    def apply(self, recipe: Recipe, name: str, value: Any) -> None:
        if is_one_of(value, self.neutral):
            recipe.passed_over.add(name)
        else:
            refuse_field(recipe, name, value)


@dataclass(frozen=True)
class Differs(Rule):
    """The field asks for no other picture, but keeps us from matching the pixels."""

    description: str
    unless: tuple[Any, ...] = ()

    def apply(self, recipe: Recipe, name: str, value: Any) -> None:
        recipe.passed_over.add(name)
        if not is_one_of(value, self.unless):
            recipe.differ(self.description)


Table = Mapping[str, Rule]
READ_BY_MODULE, NO_EFFECT = ReadByModule(), NoEffect()


def apply_table(table: Table, fields: Mapping[str, Any], recipe: Recipe) -> None:
    if len(fields) > MAX_FIELDS:
        raise InputError(f"it has more than {MAX_FIELDS:,} settings")
    for name, value in fields.items():
        if rule := rule_for(table, name):
            rule.apply(recipe, name, value)
        else:
            refuse_field(recipe, name, value)


def rule_for(table: Table, name: str) -> Rule | None:
    if name in table:
        return table[name]
    return next((rule for key, rule in table.items() if "*" in key and fnmatchcase(name, key)), None)


def refuse_field(recipe: Recipe, name: str, value: Any) -> None:
    recipe.refuse(name, f"{shown(name)}, set to {shown(value)}")


def is_one_of(value: Any, others: tuple[Any, ...]) -> bool:
    """Tools write one value in many ways, such as 1, "1.0" and "1.000000"."""
    return _comparable(value) in map(_comparable, others)


def _comparable(value: Any) -> str | float:
    text = str(value).strip().lower()
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else text


def flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values of nested JSON objects under names such as `model.name`, so that a table can list them."""
    for name, value in fields.items():
        path = (prefix + name)[:MAX_PATH_CHARACTERS]
        if isinstance(value, dict) and path.count(".") < MAX_DEPTH and len(path) < MAX_PATH_CHARACTERS:
            yield from flattened(value, f"{path}.")
        else:
            yield path, value
