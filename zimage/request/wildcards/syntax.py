"""Parses a prompt's wildcards. This is the syntax that the Dynamic Prompts extension and the Impact Pack share."""

import bisect
import functools
import itertools
import random
import re
from collections.abc import Iterable
from typing import NamedTuple

from zimage.errors import InputError
from zimage.request.kinds import shown

MAX_DEPTH = 30
# Weights are kept as whole numbers of this many parts, so that picking never rounds.
WEIGHT_PARTS = 1_000_000
SPECIAL = r"[\\{}|_$%:~!@]"
ESCAPE = re.compile(rf"\\({SPECIAL})")
TOKEN = re.compile(
    rf"""\\(?P<escaped>{SPECIAL})
    | __(?![~!@])(?P<file>(?:(?!__)[^{{}}|$()\n]){{1,200}})__
    | (?P<unknown>__|\$\$|[$%]\{{|\{{[~!@](?![|}}]))
    | [^\\{{}}|_$%]+ | .""",
    re.VERBOSE | re.DOTALL,
)
# 2$$, 1-3$$, -3$$ or 2-$$, and then perhaps a separator that ends in $$.
COUNT = re.compile(
    r"\s*(?=-?\d)(?P<least>\d{0,4})(?P<range>-(?P<most>\d{0,4}))?\$\$(?:(?P<separator>[^${}]{0,99})\$\$)?"
)
WEIGHT = re.compile(r"\s*(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})::")


class File(NamedTuple):
    """`__name__`"""

    name: str


class Line(NamedTuple):
    """A line of a file. It is parsed only when it is picked."""

    text: str
    name: str


class Options:
    def __init__(self, weighted: Iterable[tuple[int, list["Node"]]]) -> None:
        kept = [(weight, nodes) for weight, nodes in weighted if weight]
        self.weights = [weight for weight, _ in kept]
        self.items = [nodes for _, nodes in kept]
        self.ends = list(itertools.accumulate(self.weights))

    def pick(self, count: int, generator: random.Random) -> list[list["Node"]]:
        """Returns so many different options. It uses only `random()`, which is the same in every version of Python."""
        taken: list[int] = []
        for _ in range(count):
            point = int(generator.random() * (self.ends[-1] - sum(self.weights[index] for index in taken)))
            for index in sorted(taken):  # The point skips the stretch of each option that is taken.
                if point >= self.ends[index] - self.weights[index]:
                    point += self.weights[index]
            taken.append(bisect.bisect_right(self.ends, point))
        return [self.items[index] for index in taken]


class Group(NamedTuple):
    """`{a|b}`"""

    options: Options
    least: int = 1
    most: int | None = 1
    """None allows all of the options."""
    separator: str = ","


Node = str | File | Line | Group


def escaped(text: str) -> str:
    """Returns what `parse` reads as exactly this text."""
    return re.sub(SPECIAL, r"\\\g<0>", text)


def weight_at(text: str, start: int) -> tuple[int, int]:
    """Returns the weight of the option that starts there, and where its text starts."""
    if match := WEIGHT.match(text, start):
        return round(float(match[1]) * WEIGHT_PARTS), match.end()
    return WEIGHT_PARTS, start


@functools.lru_cache(256)
def parse(text: str) -> list[Node]:
    return _sequence(text, 0, 0)[0]


def _sequence(text: str, position: int, depth: int) -> tuple[list[Node], int]:
    """Reads to the end of the text or, within braces, of the option. Returns the nodes, and where they end."""
    nodes: list[Node] = []
    while token := TOKEN.match(text, position):
        if depth and token[0] in ("|", "}"):
            break
        position = token.end()
        if token["unknown"] or token[0] == "}":
            raise InputError(
                f"{shown(text[token.start() :])} is no wildcard that zimage knows; "
                "to draw such signs as they are, put \\ before each"
            )
        if token[0] == "{":
            group, position = _group(text, position, depth + 1)
            nodes.append(group)
        elif token["file"]:
            nodes.append(File(ESCAPE.sub(r"\1", token["file"])))
        else:
            nodes.append(token["escaped"] or token[0])
    return nodes, position


def _group(text: str, start: int, depth: int) -> tuple[Group, int]:
    """`start` is just after the opening brace."""
    if depth > MAX_DEPTH:
        raise InputError(f"braces are nested more than {MAX_DEPTH} deep; simplify them")
    count = COUNT.match(text, start)
    position = count.end() if count else start
    weighted, sign = [], "|"
    while sign == "|":
        weight, position = weight_at(text, position)
        nodes, position = _sequence(text, position, depth)
        weighted.append((weight, nodes))
        sign, position = text[position : position + 1], position + 1
    group = Group(Options(weighted))
    if count:
        least, most = int(count["least"] or 1), int(count["most"]) if count["most"] else None
        separator = group.separator if count["separator"] is None else count["separator"]
        group = Group(group.options, least, most if count["range"] else least, separator)
    if sign != "}":
        raise InputError(f"{shown(text[start - 1 :])} has no closing brace; add one, or write \\{{ to draw a brace")
    if not group.options.items or (group.most is not None and group.most < group.least):
        raise InputError(f"{shown(text[start - 1 :])} leaves nothing to pick; check its numbers")
    return group, position
