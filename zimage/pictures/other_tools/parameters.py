"""The text that AUTOMATIC1111 writes and many tools imitate: the prompts, and then one line of `Label: value`.

It is read in one pass, since the server reads it from any picture that is dropped on the page.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from zimage.errors import InputError
from zimage.pictures.other_tools.recipe import Recipe
from zimage.pictures.other_tools.rules import MAX_FIELDS
from zimage.request.kinds import shown

SETTINGS_LINE = "\nSteps: "
NEGATIVE_LINE = "\nNegative prompt:"
LABEL = re.compile(r"([^:,]*):? *")
# Within quotes or brackets, only these characters matter. A backslash takes the next one with it.
PUNCTUATION = re.compile(r'\\.|["\[\]{}]')
ESCAPE = re.compile(r"\\([()\[\]\\])")


class Parameters(NamedTuple):
    prompt: str
    negative_prompt: str
    fields: dict[str, str]


def parse_parameters(text: str) -> Parameters | None:
    """Returns None if the text has no line of settings."""
    words, found, settings = ("\n" + text.replace("\r\n", "\n")).rpartition(SETTINGS_LINE)
    if not found:
        return None
    prompt, _, negative_prompt = words.partition(NEGATIVE_LINE)
    line, _, after = f"Steps: {settings}".partition("\n")
    fields: dict[str, str] = {}
    for count, (label, value) in enumerate(_entries(line)):
        if count == MAX_FIELDS:
            raise InputError(f"it has more than {MAX_FIELDS:,} settings")
        # No table knows a second value of one label, so it is refused by this name.
        fields[label if fields.get(label, value) == value else f"second {label}"] = value
    if after.strip():  # An extension has added lines of its own.
        label, _, value = after.strip().partition(":")
        fields[label if label not in fields else f"second {label}"] = value.strip()
    return Parameters(prompt.strip(), negative_prompt.strip(), fields)


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise InputError(f"{what} is not valid JSON") from None


def read_prompts(parameters: Parameters, recipe: Recipe, syntax: re.Pattern[str] | None) -> None:
    """Reads the prompts, after the other settings. `syntax` finds what the tool does not read as words."""
    recipe.set("prompt", parameters.prompt)
    recipe.take_loras_from_prompt()
    if parameters.negative_prompt and recipe.uses_negative_prompt:
        recipe.set("negative_prompt", parameters.negative_prompt)
    for setting, name in (("prompt", "word weights"), ("negative_prompt", "negative word weights")):
        text = recipe.settings.get(setting)
        if not (text and syntax):
            continue
        # Each escape is two characters, so the match has the same place in both texts.
        if match := syntax.search(ESCAPE.sub("  ", text)):
            example = shown(text[match.start() :])
            recipe.refuse(name, f"{name} or other syntax, which zimage would draw as words: {example}", setting)
        recipe.settings[setting] = ESCAPE.sub(r"\1", text)


def _entries(line: str) -> Iterator[tuple[str, str]]:
    at = 0
    while at < len(line):
        match = LABEL.match(line, at)
        assert match, "the pattern also matches no text"
        label, start = match[1].strip(), match.end()
        is_enclosed = line.startswith(('"', "[", "{"), start)
        comma = line.find(",", _end_of_enclosure(line, start, label) if is_enclosed else start)
        end = len(line) if comma < 0 else comma
        value = line[start:end].strip()
        if label or value:
            yield label, parse_json(value, f"the value of {shown(label)}") if value.startswith('"') else value
        at = end + 1


def _end_of_enclosure(line: str, start: int, label: str) -> int:
    """Returns where the quotes or brackets that open at `start` are closed. Commas within them end no value."""
    depth, in_quotes = 0, False
    for mark in PUNCTUATION.finditer(line, start):
        if mark[0] == '"':
            in_quotes = not in_quotes
        elif not in_quotes and mark[0] in ("[", "{"):
            depth += 1
        elif not in_quotes and mark[0] in ("]", "}"):
            depth -= 1
        if depth == 0 and not in_quotes:
            return mark.end()
    raise InputError(f"its text is cut short in the value of {shown(label)}")


def read_size(size: str, recipe: Recipe) -> None:
    width, _, height = size.partition("x")
    recipe.set("width", width)
    recipe.set("height", height)
