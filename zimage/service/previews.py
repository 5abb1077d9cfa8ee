"""The observer of a job that is being drawn."""

from collections.abc import Callable

from PIL import Image

from zimage.engine.engine import Engine
from zimage.engine.observers import Step, StepCounter
from zimage.engine.pixels import to_pil
from zimage.request.request import Resolved


class Previewer(StepCounter):
    """Sends previews at even intervals, and reports steps. `check`, at each step, cancels by raising."""

    def __init__(
        self,
        engine: Engine,
        request: Resolved,
        count: int,
        check: Callable[[], object],
        send: Callable[[Image.Image, int], None],
        report: Callable[[int, int], None] | None,
    ) -> None:
        self.report = report
        self.engine, self.size, self.check, self.send = engine, request.size, check, send
        steps = request.steps_that_run
        self.due = sorted({max(1, steps * part // (count + 1)) for part in range(1, count + 1)})
        self.finished = 0

    def step(self, step: Step) -> None:
        self.check()
        if self.report:
            self.report(self.count(step), self.steps)
        self.finished += 1
        if self.finished in self.due:
            preview = to_pil(self.engine.load().autoencoder.preview(step.denoised()))
            self.send(preview.resize(self.size, Image.Resampling.BILINEAR), self.due.index(self.finished))
