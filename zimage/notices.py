"""Lines on stderr that tell a user of something that is no error."""

import sys

from zimage.request.dialects import Dialect

dialect = Dialect.PYTHON
"""The command line changes this, since its reader knows the settings as flags."""
_told: set[str] = set()


def printable(text: str) -> str:
    """Names come from users and from files, so control characters are shown, never obeyed."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def tell(message: str) -> None:
    """Prints to stderr, which leaves stdout to the results."""
    print(printable(dialect.respell(message)), file=sys.stderr, flush=True)


def tell_once(message: str, topic: str | None = None) -> None:
    if (topic or message) not in _told:
        _told.add(topic or message)
        tell(message)


def start_command() -> None:
    global dialect
    dialect = Dialect.FLAGS
    _told.clear()
