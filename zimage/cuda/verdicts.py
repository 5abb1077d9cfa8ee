"""Remembers which kernels have passed their proof on this card and driver. `ops/core/proof.py` runs the proofs.

A verdict is a small file beside the compiled code, so another compiler or source needs a new proof too.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from zimage import files
from zimage.cuda.card import Card
from zimage.cuda.compiler import Source, cache_path
from zimage.version import __version__

PASSED = "passed"
FAILED = "failed: "
LOADED_FILES = Path("/proc/self/maps")
LINUX_DRIVERS = re.compile(r" (/.*/lib(?:cuda|amdhip64)\.so[.\d]*)$", re.MULTILINE)
WINDOWS_DRIVERS = ("nvcuda.dll", "amdhip64*.dll")


class Entry(NamedTuple):
    """One entry point of a source, on one model of card."""

    source: Source
    name: str
    card: Card


class NotPassed(Exception):
    """Raised in place of launching a kernel that has failed its proof, or has had none yet."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


_known: dict[Entry, str] = {}
current_watcher: ContextVar[Callable[[Entry], None] | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def ignored(watcher: Callable[[Entry], None] = lambda _: None) -> Iterator[None]:
    """Lets any kernel run inside, whatever its verdict. `watcher` gets each one before it is built."""
    token = current_watcher.set(watcher)
    try:
        yield
    finally:
        current_watcher.reset(token)


def verdict(entry: Entry) -> str | None:
    """Returns `PASSED`, or why the kernel must not run, or None if it needs a proof."""
    if entry not in _known:
        failure = _read(_path(entry, whole_source=True))
        if failure.startswith(FAILED):
            _known[entry] = failure.removeprefix(FAILED)
        elif _read(_path(entry)) == PASSED:
            _known[entry] = PASSED
    return _known.get(entry)


def failures() -> dict[Entry, str]:
    """Returns the kernels that this process has wanted and must not run, with the reasons."""
    return {entry: reason for entry, reason in _known.items() if reason != PASSED}


def record_pass(entry: Entry) -> None:
    _known[entry] = PASSED
    files.write_to_cache(_path(entry), PASSED.encode())


def record_failure(entry: Entry, reason: str) -> None:
    """A failure counts for the whole source. It has its own file, so another process's lucky pass cannot replace it."""
    _known[entry] = reason
    files.write_to_cache(_path(entry, whole_source=True), f"{FAILED}{reason}".encode())


def record_no_proof(entry: Entry, reason: str) -> None:
    """Keeps the kernel from running in this process. The next process tries the proof again."""
    _known[entry] = reason


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return ""


def _path(entry: Entry, whole_source: bool = False) -> Path:
    conditions = repr((entry.card, driver_identity(), __version__, None if whole_source else entry.name))
    digest = hashlib.sha256(conditions.encode()).hexdigest()[:16]
    return cache_path(entry.source, entry.card.target).with_suffix(f".{digest}.proof")


@functools.cache
def driver_identity() -> str:
    """Returns text that changes with the driver, which must have started.

    A driver's API tells only which CUDA or HIP it supports, and many releases share that. So this is the path and size
    of its library. It also has the system's release, since AMD's driver is a part of Linux.
    """
    libraries = {Path(path) for path in LINUX_DRIVERS.findall(_read(LOADED_FILES))}
    if windows := os.environ.get("SYSTEMROOT"):
        libraries |= {path for pattern in WINDOWS_DRIVERS for path in Path(windows, "System32").glob(pattern)}
    sizes = {str(path): path.stat().st_size for path in sorted(libraries) if os.path.isfile(path)}
    return repr((platform.release(), sizes))
