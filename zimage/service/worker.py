"""One GPU's queue. A single thread draws in order of arrival, while others encode."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from PIL import Image

from zimage.errors import CheckpointError, InputError, ZImageError
from zimage.request.request import Resolved
from zimage.service.background import Background
from zimage.service.jobs import EncodedPicture, Job, ModelFacts, Progress, Unavailable

if TYPE_CHECKING:
    from zimage.engine.engine import Engine

ENCODING_THREADS = 4
log = logging.getLogger("zimage")
Arrival = Future[EncodedPicture] | Progress | None


class _Cancelled(Exception):
    """Nobody waits for the job any more."""


@dataclass(eq=False)
class _Ticket:
    job: Job | None
    """It becomes None once nobody waits, which also frees the job's uploads."""
    deliver: Callable[[Arrival], object]

    def check(self) -> Job:
        if (job := self.job) is None:
            raise _Cancelled
        return job


class Worker:
    def __init__(self, open_engine: Callable[[], "Engine"]) -> None:
        self._drawing = ThreadPoolExecutor(1, "zimage-drawing")
        self._encoding = Background(ENCODING_THREADS)
        self._waiting: list[_Ticket] = []
        self._open_engine = open_engine
        self.loading = self._drawing.submit(self._load)

    def _load(self) -> ModelFacts:
        self.engine = self._open_engine()
        self.engine.load()
        checkpoint = self.engine.checkpoint
        return ModelFacts(checkpoint.default_size, checkpoint.variant, checkpoint.control is not None)

    def close(self) -> None:
        self._drawing.shutdown(wait=False, cancel_futures=True)

    async def draw(self, job: Job) -> AsyncGenerator[EncodedPicture | Progress, None]:
        loop = asyncio.get_running_loop()
        arrivals = asyncio.Queue[Arrival]()
        if self.loading.done() and not self.loading.exception():
            # A prompt that is too long need not wait for its turn to be refused.
            await asyncio.to_thread(self.engine.checkpoint.check_prompts, job.request)
        ticket = _Ticket(job, lambda arrival: loop.call_soon_threadsafe(arrivals.put_nowait, arrival))
        self._waiting.append(ticket)
        work = self._drawing.submit(self._work, ticket)
        work.add_done_callback(lambda _: ticket.job and ticket.deliver(None))
        try:
            while arrival := await arrivals.get():
                yield arrival if isinstance(arrival, Progress) else await asyncio.wrap_future(arrival)
            work.result()
        finally:
            ticket.job = None
            self._waiting.remove(ticket)
            work.cancel()

    def _work(self, ticket: _Ticket) -> None:
        try:
            with contextlib.suppress(_Cancelled):
                if self.loading.exception():
                    self._reload()
                self._run(ticket)
            return
        except ZImageError as error:
            failure = type(error)(str(error))
        raise failure  # From out here it holds no frame, and so no tensor.

    def _run(self, ticket: _Ticket) -> None:
        job = ticket.check()
        request = self.engine.resolve(job.request)
        if job.max_pixels and math.prod(request.final_size) > job.max_pixels:
            size = "{}x{}".format(*request.final_size)
            raise InputError(f"{size} is past the limit of {job.max_pixels:,} pixels; ask for a smaller picture")
        if job.max_output_pixels and job.count * math.prod(request.output_size) > job.max_output_pixels:
            raise InputError(f"the pictures would pass {job.max_output_pixels:,} pixels in all; ask for fewer")
        for index in range(job.count):
            try:
                self._draw(ticket, request.nth(index), index)
                continue
            except (CheckpointError, RuntimeError):
                log.exception("the model's files or the GPU failed, so the model is loaded again")
            self._reload()
            request = self.engine.resolve(replace(job.request, seed=request.seed))
            self._draw(ticket, request.nth(index), index)

    def _reload(self) -> None:
        """Until it succeeds, `loading` shows that nothing can be drawn. Each later job tries again."""
        self.loading = Future()
        try:
            if hasattr(self, "engine"):
                self.engine.unload()
            self.loading.set_result(self._load())
        except Exception as error:
            log.error("the model could not be loaded: %s", error)
            self.loading.set_exception(Unavailable(str(error)))
            raise Unavailable("the model could not be loaded; see the server's log") from None

    def _draw(self, ticket: _Ticket, request: Resolved, index: int) -> None:
        from zimage.service.previews import Previewer  # It imports torch, which a server first listens without.

        job = ticket.check()
        start, is_last = time.perf_counter(), index == job.count - 1

        def send(picture: Image.Image, preview_index: int | None = None, **details: Any) -> None:
            def encode() -> EncodedPicture:
                is_preview = preview_index is not None
                enlarge = is_preview and job.enlarge_previews
                shown = picture.resize(request.size, Image.Resampling.BILINEAR) if enlarge else picture
                data = job.encoding.encode(shown, threads=is_last and not is_preview and len(self._waiting) < 2)
                return EncodedPicture(data=data, size=shown.size, preview_index=preview_index, **details)

            ticket.check()
            ticket.deliver(self._encoding.submit(encode))

        def report(step: int, steps: int) -> None:
            ticket.deliver(Progress(index, step, steps))

        previewer = Previewer(self.engine, request, job, ticket.check, send, report)
        generated = self.engine.generate(request, previewer, upcoming=self._waiting_prompts())
        picture = generated.to_pil()
        tokens = self.engine.checkpoint.tokenize(request.prompt)
        send(picture, record=generated.record, seconds=time.perf_counter() - start, prompt_tokens=len(tokens))

    def _waiting_prompts(self) -> list[str]:
        requests = [job.request for ticket in list(self._waiting) if (job := ticket.job)]
        return [text for request in requests for text in (request.prompt, request.negative_prompt) if text]
