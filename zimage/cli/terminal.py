"""Text for a terminal. Names come from users and from files, so control characters are shown, never obeyed."""

import sys


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def tell(message: str) -> None:
    """Prints to stderr, which leaves stdout to the results."""
    print(printable(message), file=sys.stderr, flush=True)


def print_table(rows: list[list[str]]) -> None:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]))
