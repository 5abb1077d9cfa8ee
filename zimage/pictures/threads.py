"""Pillow, NumPy and zlib let go of Python's lock, so work on a large picture is shared among threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
THREADS = min(12, os.cpu_count() or 1)


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(THREADS, "zimage-pictures") as pool:
        return list(pool.map(function, items))
