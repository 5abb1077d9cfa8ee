"""Lines on stderr that tell a user of something that is no error."""

import contextlib
import io
import sys
from collections.abc import Iterable

from zimage.request.dialects import Dialect, first_mentioned

dialect = Dialect.PYTHON
"""The command line changes this, since its reader knows the settings as flags."""
_told: set[str] = set()
_not_typed: set[str] = set()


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
    """A user has no use for this about a setting that came from a picture or a default, since they did not give it."""
    setting = first_mentioned(notice)
    if not (setting and setting.name in _not_typed):
        tell_once(notice)


def were_not_typed(settings: Iterable[str]) -> None:
    _not_typed.update(settings)


def quietly(is_quiet: bool) -> contextlib.AbstractContextManager[object]:
    """Hides notices and progress bars, the libraries' too. An error is reported outside it, and so is still seen."""
    return contextlib.redirect_stderr(io.StringIO()) if is_quiet else contextlib.nullcontext()


def start_command() -> None:
    global dialect
    dialect = Dialect.FLAGS
    _told.clear()
    _not_typed.clear()
