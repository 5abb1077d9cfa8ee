"""A prompt with the names of columns in braces, such as "a {Colour} {Shape} on marble"."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from zimage.request.wildcards.syntax import escaped

# An escaped character, or a name in braces. Braces around `|`, `$$` or `__name__` are wildcards, and name no column.
PART = re.compile(r"\\(?P<escaped>.)|\{(?!__|[^{}|$]*\$\$)(?P<name>[^{}|\\]+)\}", re.DOTALL)


@dataclass(frozen=True)
class Template:
    text: str
    has_wildcards: bool = False
    """Whether the prompt's wildcards are expanded later. A cell is only ever text, so its signs are then escaped."""

    @property
    def names(self) -> list[str]:
        return [part["name"] for part in PART.finditer(self.text) if part["name"]]

    def filled(self, cell_of: Callable[[str], str]) -> str:
        def replacement(part: re.Match[str]) -> str:
            if part["name"]:
                return escaped(cell_of(part["name"])) if self.has_wildcards else cell_of(part["name"])
            return part["escaped"] if part["escaped"] in "{}" and not self.has_wildcards else part[0]

        return PART.sub(replacement, self.text)
