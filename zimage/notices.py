"""Lines on stderr that tell a user of something that is no error."""

import sys
from collections.abc import Iterable

from zimage.request.dialects import Dialect, first_mentioned

dialect = Dialect.PYTHON
"""The command line changes this, since its reader knows the settings as flags."""
_told: set[str] = set()
_from_picture: set[str] = set()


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


def tell_of_no_effect(notice: str) -> None:
    """A user has no use for this about a setting that came from a picture, since they did not give it."""
    setting = first_mentioned(notice)
    if not (setting and setting.name in _from_picture):
        tell_once(notice)


def came_from_picture(settings: Iterable[str]) -> None:
    _from_picture.update(settings)


def start_command() -> None:
    global dialect
    dialect = Dialect.FLAGS
    _told.clear()
    _from_picture.clear()
