"""Watching a picture being sampled: progress, previews and cancellation."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from zimage import devices
from zimage.request.resolved import Resolved


@dataclass(frozen=True)
class Step:
    """A step that has been queued on the device. Its tensors are made only when they are asked for."""

    index: int
    sigma: float
    """The noise level before the step."""
    latent: Callable[[], Tensor]
    denoised: Callable[[], Tensor]
    """It returns the estimate of the finished latent."""
    preview: Callable[[], Image.Image]
    """It returns a rough picture of that estimate, an eighth of the size."""


class Observer:
    """This one does nothing. To cancel a picture, a subclass raises an exception."""

    def start(self, request: Resolved) -> None:
        """It is called before each picture."""

    @contextlib.contextmanager
    def sampling(self, device: torch.device, steps: int) -> Iterator[None]:
        """Surrounds the steps of one pass."""
        yield

    def step(self, step: Step) -> Tensor | None:
        """It may return another latent to go on from."""
        return None

    def wants_to_stop(self) -> bool:
        """It is asked after each step. If it says so, the latent is decoded as it is, and no later pass runs."""
        return False


class StepTimer(Observer):
    """On a GPU the times come from events, so the host never holds it up."""

    @contextlib.contextmanager
    def sampling(self, device: torch.device, steps: int) -> Iterator[None]:
        self.device = device
        self.marks: list[Any] = []
        self.mark()
        yield

    def step(self, step: Step) -> Tensor | None:
        self.mark()
        return None

    def mark(self) -> None:
        if self.device.type == "cuda":
            self.marks.append(torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True)))
        else:
            devices.synchronize(self.device)
            self.marks.append(time.perf_counter())

    def seconds(self) -> list[float]:
        if self.device.type != "cuda":
            return [end - start for start, end in itertools.pairwise(self.marks)]
        self.marks[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(self.marks)]


class StepCounter(StepTimer):
    """It counts the steps that have finished. To keep the GPU busy, it waits only for the step before the newest."""

    @contextlib.contextmanager
    def sampling(self, device: torch.device, steps: int) -> Iterator[None]:
        self.steps = steps
        with super().sampling(device, steps):
            yield

    def count(self, step: Step) -> int:
        self.mark()
        finished = step.index + 1
        if self.device.type == "cuda":
            finished = finished if finished == self.steps else finished - 1
            self.marks[finished].synchronize()
        return finished


class ProgressBar(StepCounter):
    """A bar with it/s on stderr."""

    def __init__(self, **tqdm_options: Any) -> None:
        self.options = {"smoothing": 0} | tqdm_options

    @contextlib.contextmanager
    def sampling(self, device: torch.device, steps: int) -> Iterator[None]:
        from tqdm.auto import tqdm

        with tqdm(total=steps, **self.options) as self.bar, super().sampling(device, steps):
            yield

    def step(self, step: Step) -> Tensor | None:
        if not self.bar.disable:
            self.bar.update(self.count(step) - self.bar.n)
        return None
