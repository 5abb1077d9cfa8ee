"""Encodes and saves pictures while the next is drawn."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
BACKLOG = 3


class Background:
    """When the threads fall behind, `submit` waits, so that pictures never pile up in memory."""

    def __init__(self, threads: int = 1) -> None:
        self.pool = ThreadPoolExecutor(threads, "zimage-encoder")
        self.places = threading.Semaphore(threads + BACKLOG)

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        self.places.acquire()
        future = self.pool.submit(task)
        future.add_done_callback(lambda _: self.places.release())
        return future

    def run_all(self, tasks: Iterable[Callable[[], object]]) -> None:
        """Runs each task while the next is being made. It waits for those that have begun, after Ctrl-C too."""
        running: deque[Future[object]] = deque()
        with self.pool:
            for task in tasks:
                running.append(self.submit(task))
                while running and running[0].done():
                    running.popleft().result()
            for future in running:
                future.result()
