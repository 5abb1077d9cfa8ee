"""Results on stdout."""

import json
import math
import sys
from collections.abc import Iterable

from zimage.files import write_result
from zimage.notices import printable


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        write_result(sys.stdout, f"{printable(line)}\n")


def print_json(value: object) -> None:
    """It is ASCII, so no name in it can reach a terminal as a control character."""
    print_lines([json.dumps(_without_infinity(value))])


def _without_infinity(value: object) -> object:
    """JSON has no infinity, which is the PSNR of equal pictures and the error of a NaN. It becomes null."""
    if isinstance(value, dict):
        return {key: _without_infinity(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_infinity, value))
    return None if value == math.inf else value


def print_table(rows: list[list[str]]) -> None:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        print_lines(["  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])])
