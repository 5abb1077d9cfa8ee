"""Where zimage keeps its own files, and how it writes any file."""

import contextlib
import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from zimage.errors import CheckpointError, InputError, ZImageError

DRAFTS = ".zimage-*.tmp"


def shipped(name: str) -> Path:
    """`kernels` or `models`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zimage"


@contextlib.contextmanager
def draft(folder: Path, data: bytes | Iterable[bytes], like: Path | None = None) -> Iterator[Path]:
    """Returns a hidden, complete file in `folder`, for the caller to rename. Otherwise it is removed."""
    path = folder / DRAFTS.replace("*", uuid.uuid4().hex)
    try:
        with path.open("xb") as file:
            if like and like.exists():  # A private file stays private.
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    shutil.copymode(like, path)
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Readers, and other writers, see the old file or the new one, never a part."""
    with draft(path.parent, data, like=path) as complete:
        complete.replace(path)


def refuse_to_replace(output: Path, inputs: Iterable[Path]) -> None:
    for path in inputs:
        with contextlib.suppress(OSError):
            if output.samefile(path):
                raise InputError(f"the output {output} would replace an input; give it another name")


def home_expanded(path: str | Path) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises)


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


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except ZImageError:
        raise
    except OSError as error:
        cause = "the folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"cannot write to {path}: {cause}; name a writable place") from error


def try_writing(path: Path, exact: bool) -> None:
    """Raises an OSError unless this very file could be written or, if it is not `exact`, another beside it."""
    target = path.resolve() if exact else path
    if exact and target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is read-only or not a plain file")
    with draft(target.parent, b""):
        pass


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
