"""Where zimage keeps its own files, and how it reads and writes any file."""

import contextlib
import errno
import functools
import hashlib
import io
import itertools
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

from zimage.errors import CheckpointError, InputError, ZImageError

if sys.platform != "win32":
    import fcntl

# This stands for stdin where a file's name is needed.
STDIN = Path("<stdin>")
# A shell gives this status to a program whose reader, such as `head`, has had enough.
BROKEN_PIPE = 141
DRAFTS = ".zimage-*.tmp"
# Where files cannot be locked, a draft counts as abandoned when nothing has been written to it for this long.
ABANDONED_SECONDS = 24 * 3600


def shipped(name: str) -> Path:
    """Returns the folder `kernels` or `models`. It is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    """A relative XDG_CACHE_HOME is ignored, as the XDG standard says: it would move with the current folder."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / ".cache") / "zimage"


def write_atomically(path: Path, data: bytes | Iterable[bytes], private: bool = False) -> None:
    """Readers see the old file or the new one, never a part. Only its owner can read a `private` file."""
    with _draft(path.parent, private) as (draft, file):
        if not private:
            with contextlib.suppress(OSError):  # The file may be new, and some file systems have no modes.
                shutil.copymode(path, draft)
        _write_to_disk(file, data)
        draft.replace(path)


def write_without_replacing(path: Path, data: bytes) -> Path:
    """Writes atomically, and returns the file. If the name is taken, a number is added to it."""
    with _draft(path.parent) as (draft, file):
        _write_to_disk(file, data)
        return move_without_replacing(draft, path)


def move_without_replacing(source: Path, path: Path) -> Path:
    """Moves a file, and returns where it went. If the name is taken, a number is added to it."""
    target = path
    for number in itertools.count(2):
        try:
            # Creating the file reserves its name, so two processes cannot both take it.
            target.touch(exist_ok=False)
            break
        except FileExistsError:
            target = path.with_stem(f"{path.stem}-{number}")
    try:
        return source.replace(target)
    except OSError:
        target.unlink()
        raise


@contextlib.contextmanager
def _draft(folder: Path, private: bool = False) -> Iterator[tuple[Path, BinaryIO]]:
    """Opens a hidden file in `folder`, for the caller to fill and rename. If it is not renamed, it is removed."""
    _remove_abandoned_drafts_once(folder.absolute())
    opener = functools.partial(os.open, mode=0o600 if private else 0o666)
    while True:
        path = folder / DRAFTS.replace("*", uuid.uuid4().hex)
        try:
            with open(path, "xb", opener=opener) as file:
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):  # Some file systems have no locks.
                        fcntl.flock(file, fcntl.LOCK_EX)
                # Until it was locked, another process could take it for abandoned and remove it.
                if path.exists():
                    yield path, file
                    return
        finally:
            path.unlink(missing_ok=True)


def _write_to_disk(file: BinaryIO, data: bytes | Iterable[bytes]) -> None:
    file.writelines([data] if isinstance(data, bytes) else data)
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "win32":  # Windows cannot rename an open file. Elsewhere it stays open, to keep its lock.
        file.close()


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes the drafts of processes that were killed during a save."""
    for path in folder.glob(DRAFTS):
        with contextlib.suppress(OSError):
            if path.is_file():
                _remove_if_abandoned(path)


# Listing a large folder before every save would be slow.
_remove_abandoned_drafts_once = functools.cache(remove_abandoned_drafts)


def _remove_if_abandoned(draft: Path) -> None:
    """A live writer holds a lock on its draft. The system releases the lock when the writer dies."""
    if sys.platform != "win32":
        with draft.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:
                pass  # This file system has no locks, so the draft's age decides.
            else:
                draft.unlink()
                return
    if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
        draft.unlink()


def refuse_to_replace(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """An input is recognised under any of its names, such as a link to it."""
    input_files = {_identity(path) for path in set(inputs)} - {None}
    for output in outputs:
        if _identity(output) in input_files:
            raise InputError(f"the output {output} would replace an input; give the output another name")


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def home_expanded(path: str | Path) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user."""
    if "\0" in str(path):
        raise InputError(f"{str(path)[:40]!r} has a null character, which no path may have; remove it")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises)


def write_to_cache(path: Path, data: bytes) -> None:
    # A read-only or full disk only costs the next process some time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)


def read_input(path: Path, max_bytes: int) -> bytes:
    """Reads a file of the user's, or `STDIN`."""
    with reading(path, InputError):
        if path == STDIN:
            data = sys.stdin.buffer.read(max_bytes + 1) if sys.stdin else b""
        else:
            with path.open("rb") as file:
                data = file.read(max_bytes + 1)
    if path == STDIN and not data:
        raise InputError("stdin is empty; pipe something into it, and give - to one flag only")
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes >> 20} MiB; give a smaller one")
    return data


def as_text(data: bytes, name: object, way_out: str = "save it as UTF-8 text") -> str:
    try:
        text = io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{name}, line {line}: it is not UTF-8; {way_out}") from None
    if "\0" in text or text.startswith("{\\rtf"):
        raise InputError(f"{name} is not plain UTF-8 text; {way_out}")
    return text


def write_result(stdout: IO[Any], result: str | bytes) -> None:
    try:
        stdout.write(result)
        stdout.flush()
    except OSError as error:
        with contextlib.suppress(OSError):  # Python would otherwise try again as it ends, and print that failure.
            stdout.close()
        if isinstance(error, BrokenPipeError):
            sys.exit(BROKEN_PIPE)
        raise InputError(f"cannot write to stdout: {error.strerror}") from error


@contextlib.contextmanager
def reading(path: Path, error_type: type[ZImageError] = CheckpointError) -> Iterator[None]:
    try:
        yield
    except ZImageError:
        raise
    except OSError as error:
        raise error_type(f"cannot read {path}: {error.strerror or error}") from error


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
    """Raises an OSError if the folder of `path` cannot be written to. With `exact`, the file itself is checked too."""
    target = path.resolve() if exact else path
    if exact and target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is read-only or not a plain file")
    with _draft(target.parent):
        pass


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
