"""The observer of a job that is being drawn."""

import time
from collections.abc import Callable

from PIL import Image

from zimage.engine import Step, StepCounter
from zimage.request.resolved import Resolved
from zimage.service.jobs import Job, Progress

# It gets a preview, the size to show it at, and its index.
SendPreview = Callable[[Image.Image, tuple[int, int], int], None]


class JobObserver(StepCounter):
    """Reports steps, and sends previews at even intervals. `check` is called often, and cancels by raising."""

    def __init__(
        self, job: Job, check: Callable[[], object], report: Callable[[Progress], object], send: SendPreview
    ) -> None:
        self.job, self.check, self.report, self.send = job, check, report, send
        self.picture = -1

    def start(self, request: Resolved) -> None:
        self.check()
        self.picture += 1
        self.started = self.last_sent = time.perf_counter()
        self.size, self.total = request.passes[0].size, request.total_steps
        count = self.job.previews
        self.due = sorted({max(1, self.total * part // (count + 1)) for part in range(1, count + 1)})
        self.queued = 0
        """The steps of all the picture's passes so far."""

    def step(self, step: Step) -> None:
        self.check()
        if self.job.progress:
            in_earlier_passes = self.queued - step.index
            self.report(Progress(self.picture, min(in_earlier_passes + self.count(step), self.total), self.total))
            self.check()  # Counting waited for the GPU, and the job may have been cancelled meanwhile.
        self.queued += 1
        if self.queued in self.due and time.perf_counter() - self.last_sent >= self.job.preview_gap:
            preview = step.preview()
            self.send(preview, self.size if self.job.enlarge_previews else preview.size, self.due.index(self.queued))
            self.last_sent = time.perf_counter()
