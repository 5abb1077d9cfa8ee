"""Step times as the device sees them, and a progress bar that shows them."""

import itertools
import time
from typing import Any, Self

import torch

from zimage import devices


class StepClock:
    """Call it before the first step and after each. A GPU's times come from events, so the host never holds it up."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.marks: list[Any] = []

    def __call__(self) -> None:
        if self.device.type == "cuda":
            self.marks.append(torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True)))
            return
        devices.synchronize(self.device)
        self.marks.append(time.perf_counter())

    def seconds(self) -> list[float]:
        if self.device.type != "cuda":
            return [end - start for start, end in itertools.pairwise(self.marks)]
        self.marks[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(self.marks)]


class StepBar(StepClock):
    """A bar with it/s on stderr. It counts finished steps, not queued ones, and always leaves the GPU one queued."""

    def __init__(self, device: torch.device, steps: int, options: dict[str, Any]) -> None:
        from tqdm.auto import tqdm

        super().__init__(device)
        self.steps, self.bar = steps, tqdm(total=steps, **{"smoothing": 0} | options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def __call__(self) -> None:
        super().__call__()
        if self.bar.disable:
            return
        queued = done = len(self.marks) - 1
        if self.device.type == "cuda" and queued:
            done = queued if queued == self.steps else queued - 1
            self.marks[done].synchronize()
        self.bar.update(done - self.bar.n)
