"""Pillow, NumPy and zlib let go of Python's lock, so work on a large picture is shared among threads."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
THREADS = min(12, os.cpu_count() or 1)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting threads can take longer than their work, so they are kept. A forked process needs its own."""
    return ThreadPoolExecutor(THREADS, "zimage-pictures")


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(map(function, items) if len(items) < 2 else _pool(os.getpid()).map(function, items))
