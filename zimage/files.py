"""Where zimage keeps its own files, and how it writes any file."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from zimage.errors import CheckpointError

DRAFTS = ".zimage-*.tmp"


def shipped(name: str) -> Path:
    """`kernels` or `models`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zimage"


@contextlib.contextmanager
def draft(folder: Path, data: bytes | Iterable[bytes]) -> Iterator[Path]:
    """A hidden, complete file in `folder`, for the caller to rename. Otherwise it is removed."""
    path = folder / DRAFTS.replace("*", uuid.uuid4().hex)
    try:
        with path.open("xb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Readers, and other writers, see the old file or the new one, never a part."""
    with draft(path.parent, data) as complete:
        complete.replace(path)


def write_to_cache(path: Path, data: bytes) -> None:
    # A read-only or full disk only costs the next process some time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
