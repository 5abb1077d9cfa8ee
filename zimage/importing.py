"""Quick imports, for a process that is zimage's own."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What importing creates lives for ever: the collector would walk it again and again, and once more at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
