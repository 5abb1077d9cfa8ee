"""One GPU's queue. A single thread draws in order of arrival, while others encode."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL import Image

from zimage.errors import ZImageError
from zimage.pictures.reading import decode_images
from zimage.request.request import Request
from zimage.service.background import Background
from zimage.service.jobs import EncodedPicture, Job, ModelFacts, Progress, Unavailable

if TYPE_CHECKING:
    from zimage.engine import Engine, Generated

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
    engine: "Engine"

    def __init__(self, open_engine: Callable[[], "Engine"]) -> None:
        self._drawing = ThreadPoolExecutor(1, "zimage-drawing")
        self._checking = ThreadPoolExecutor(1, "zimage-checking")
        self._encoding = Background(ENCODING_THREADS)
        self._waiting: list[_Ticket] = []
        self._open_engine = open_engine
        self.loading = self._drawing.submit(self._load)

    def _load(self) -> ModelFacts:
        if hasattr(self, "engine"):
            self.engine.reopen()
        else:
            self.engine = self._open_engine()
        self.engine.load()
        model = self.engine.description
        return ModelFacts(
            model.default_size, model.defaults.steps, model.variant, model.has_control_net, model.name == "demo"
        )

    def close(self) -> None:
        for pool in (self._checking, self._drawing):
            pool.shutdown(wait=False, cancel_futures=True)

    async def check(self, job: Job) -> tuple[str, ...]:
        if not self.loading.done() or self.loading.exception():
            return ()
        return await asyncio.wrap_future(self._checking.submit(self._check, job))

    async def draw(self, job: Job) -> AsyncGenerator[EncodedPicture | Progress, None]:
        loop = asyncio.get_running_loop()
        arrivals = asyncio.Queue[Arrival]()
        if self._waiting:
            # A job that cannot be drawn need not wait for its turn to be refused.
            await self.check(job)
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
        raise failure  # Raised out here, the error holds none of the frames that hold tensors.

    def _run(self, ticket: _Ticket) -> None:
        from zimage.service.previews import JobObserver  # It imports torch, which a server first listens without.

        job = ticket.check()
        # The photos are decoded once for all the job's pictures.
        request = decode_images(job.request)
        self._check(replace(job, request=request))
        observer = JobObserver(job, ticket.check, ticket.deliver, functools.partial(self._send_preview, ticket))
        pictures = self.engine.generate_many(
            map(request.nth, range(job.count)),
            observer,
            waiting=functools.partial(self._other_requests, ticket),
            recover=self._reload,
        )
        for generated in pictures:
            self._send_picture(ticket, generated, observer.started)

    def _check(self, job: Job) -> tuple[str, ...]:
        resolved = self.engine.prepare(job.request)
        if job.limits:
            job.limits.check(resolved, job.count)
        return resolved.notices

    def _reload(self) -> None:
        """Until it succeeds, `loading` shows that nothing can be drawn. Each later job tries again."""
        self.loading = Future()
        try:
            self.loading.set_result(self._load())
        except Exception as error:
            log.error("the model could not be loaded: %s", error)
            self.loading.set_exception(Unavailable(str(error)))
            raise Unavailable("the model could not be loaded; see the server's log") from None

    def _send_preview(self, ticket: _Ticket, preview: Image.Image, size: tuple[int, int], index: int) -> None:
        encoding = ticket.check().encoding

        def encode() -> EncodedPicture:
            data = encoding.encode(preview.resize(size, Image.Resampling.BILINEAR), threads=False)
            return EncodedPicture(data=data, size=size, preview_index=index)

        ticket.deliver(self._encoding.submit(encode))

    def _send_picture(self, ticket: _Ticket, generated: "Generated", started: float) -> None:
        encoding, picture = ticket.check().encoding, generated.to_pil()
        described = EncodedPicture(
            data=b"",
            size=picture.size,
            record=generated.record,
            seconds=time.perf_counter() - started,
            prompt_tokens=self.engine.count_tokens(generated.request.prompt),
            notices=generated.request.notices,
        )
        threads = generated.is_last
        ticket.deliver(self._encoding.submit(lambda: replace(described, data=encoding.encode(picture, threads))))

    def _other_requests(self, own: _Ticket) -> list[Request]:
        return [job.request for ticket in list(self._waiting) if ticket is not own and (job := ticket.job)]
