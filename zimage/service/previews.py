"""The observer of a job that is being drawn."""

import time
from collections.abc import Callable

from PIL import Image

from zimage.engine.engine import Engine
from zimage.engine.observers import Step, StepCounter
from zimage.engine.pixels import to_pil
from zimage.request.request import Resolved
from zimage.service.jobs import Job


class Previewer(StepCounter):
    """Sends previews at even intervals, and reports steps. `check`, at each step, cancels by raising."""

    def __init__(
        self,
        engine: Engine,
        request: Resolved,
        job: Job,
        check: Callable[[], object],
        send: Callable[[Image.Image, int], None],
        report: Callable[[int, int], None],
    ) -> None:
        self.report = report if job.progress else None
        self.engine, self.check, self.send = engine, check, send
        steps, count = request.steps_that_run, job.previews
        self.gap, self.last_sent = job.preview_gap, time.monotonic()
        self.due = sorted({max(1, steps * part // (count + 1)) for part in range(1, count + 1)})
        self.finished = 0

    def step(self, step: Step) -> None:
        self.check()
        if self.report:
            self.report(self.count(step), self.steps)
        self.finished += 1
        if self.finished in self.due and time.monotonic() - self.last_sent >= self.gap:
            preview = to_pil(self.engine.load().autoencoder.preview(step.denoised()))
            self.send(preview, self.due.index(self.finished))
            self.last_sent = time.monotonic()
