"""One GPU's queue. A single thread owns the pipeline and draws in order of arrival, while others encode."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from zimage.errors import InputError, NotEnoughMemoryError, NotFiniteError
from zimage.pictures import saving
from zimage.pictures.reading import Photos
from zimage.request.request import Request
from zimage.serve.jobs import SUFFIXES, Job, Picture, Refused
from zimage.serve.lora_folder import LoraFolder

if TYPE_CHECKING:
    from zimage.pipeline.pipeline import ZImagePipeline

ENCODERS = 4


class _Left(Exception):
    """The client has gone."""


@dataclass
class _Ticket:
    job: Job | None
    """None once nobody waits, which also frees its uploads."""
    deliver: Callable[["Future[Picture] | None"], object]

    def check(self) -> Job:
        if (job := self.job) is None:
            raise _Left
        return job


class Studio:
    def __init__(self, open_pipeline: Callable[[], "ZImagePipeline"], lora_dir: Path | None, metadata: bool) -> None:
        self.loras, self.metadata = LoraFolder(lora_dir), metadata
        self.artist, self.encoders = (
            ThreadPoolExecutor(1, "zimage-artist"),
            ThreadPoolExecutor(ENCODERS, "zimage-encoder"),
        )
        self.loading = self.artist.submit(self._load, open_pipeline)

    def _load(self, open_pipeline: Callable[[], "ZImagePipeline"]) -> int:
        """Returns the side of the model's default picture."""
        self.pipe = open_pipeline()
        self.pipe.load()
        return self.pipe.checkpoint.default_size

    def close(self) -> None:
        self.artist.shutdown(wait=False, cancel_futures=True)

    async def draw(self, job: Job) -> AsyncGenerator[Picture, None]:
        """Closing it cancels what is not yet drawn."""
        loop, arrivals = asyncio.get_running_loop(), asyncio.Queue["Future[Picture] | None"]()
        if self.loading.done() and not self.loading.exception():
            await asyncio.to_thread(self._check, job)
        ticket = _Ticket(job, lambda arrival: loop.call_soon_threadsafe(arrivals.put_nowait, arrival))
        work = self.artist.submit(self._work, ticket)
        work.add_done_callback(lambda _: ticket.job and ticket.deliver(None))
        try:
            while encoding := await arrivals.get():
                yield await asyncio.wrap_future(encoding)
            work.result()
        finally:
            ticket.job = None
            work.cancel()

    def _check(self, job: Job) -> None:
        """What only the model knows, so that a prompt that is too long does not wait for its turn to be refused."""
        for name in ("prompt", "negative_prompt"):
            try:
                self.pipe.tokenize(getattr(job.request, name))
            except InputError as error:
                raise Refused(str(error), name) from None

    def _work(self, ticket: _Ticket) -> None:
        if self.loading.exception():
            raise Refused("the model could not be loaded; see the server's log", status=503)
        try:
            with contextlib.suppress(_Left):
                job, pipe = ticket.check(), self.pipe
                self.loras.activate(pipe, job.loras)
                photos = job.photos()
                request = pipe.settle(job.request, photos)
                for seed in range(request.seed or 0, (request.seed or 0) + job.count):
                    self._draw(ticket, replace(request, seed=seed), photos)
            return
        except InputError as error:
            refusal = Refused(str(error))
        except NotEnoughMemoryError as error:
            refusal = Refused(str(error), status=507, code="out_of_memory")
        except NotFiniteError as error:
            refusal = Refused(str(error), status=500)
        raise refusal  # From out here, so that it holds no frame, and with it no tensor.

    def _draw(self, ticket: _Ticket, request: Request, photos: Photos) -> None:
        job, pipe, start = ticket.check(), self.pipe, time.perf_counter()
        size = request.width or 0, request.height or 0
        steps = request.steps_that_run
        previews = sorted(
            {max(1, steps * part // (job.partial_images + 1)) - 1 for part in range(1, job.partial_images + 1)}
        )

        def send(picture: Image.Image, **details: Any) -> None:
            ticket.check()
            ticket.deliver(self.encoders.submit(self._encode, job, picture, details))

        def watch(index: int, sigma: float, latent: Any, finished: Any) -> Any:
            if index in previews:
                send(
                    pipe.preview(finished).resize(size, Image.Resampling.BILINEAR), partial_index=previews.index(index)
                )
            return latent

        def on_step() -> None:
            ticket.check()

        picture = pipe.draw(request, on_step, photos, watch if job.stream and previews else None)
        tokens = len(pipe.tokenize(request.prompt))
        send(picture, record=pipe.record(request, photos), seconds=time.perf_counter() - start, tokens=tokens)

    def _encode(self, job: Job, picture: Image.Image, details: dict[str, Any]) -> Picture:
        quality = {} if job.quality is None else {"quality": job.quality}
        try:
            return Picture(
                saving.encode(picture, SUFFIXES[job.output_format], self.metadata, **quality), picture.size, **details
            )
        except InputError as error:
            raise Refused(str(error), "output_format") from None
