"""One request for pictures, from its body to the last byte of its answer."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from zimage.errors import InputError
from zimage.serve import replies
from zimage.serve.jobs import MOST_BODY_BYTES, Job, Picture, Refused, parse
from zimage.serve.lora_folder import LoraFolder

UPLOAD_SECONDS = 120
MOST_JSON_BYTES = 1 << 20
CLIENT_LEFT = 499
log = logging.getLogger("zimage")


class Backend(Protocol):
    @property
    def loading(self) -> Future[int]:
        """Ends with the side of the model's default picture."""

    def draw(self, job: Job) -> AsyncGenerator[Picture, None]: ...

    def close(self) -> None: ...


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        self.requests = Counter("zimage_requests", "Requests for pictures, by status.", ["status"], registry=own)
        self.pictures = Counter("zimage_pictures", "Pictures drawn.", registry=own)
        self.ready = Gauge("zimage_ready", "Whether the model is loaded.", registry=own)
        self.queued = Gauge("zimage_queued_requests", "Requests that wait or are being drawn.", registry=own)
        buckets = [0.125 * 2**power for power in range(12)]
        self.drawing = Histogram(
            "zimage_picture_seconds", "A picture's time on its GPU.", registry=own, buckets=buckets
        )
        self.answering = Histogram("zimage_request_seconds", "From request to answer.", registry=own, buckets=buckets)


@dataclass
class Desk:
    """What all exchanges share."""

    backend: Backend
    loras: LoraFolder
    capacity: int
    queued: int = 0
    metrics: Metrics = field(default_factory=Metrics)
    shelf: replies.Shelf = field(default_factory=replies.Shelf)
    decoding: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


class Exchange(Response):
    """As a response of its own it has the connection throughout, so it sees the client leave at any moment."""

    def __init__(self, desk: Desk, edit: bool) -> None:
        super().__init__()
        self.desk, self.edit, self.streaming = desk, edit, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        desk, request, start, status = self.desk, Request(scope, receive), time.perf_counter(), 200
        desk.queued += 1
        try:
            if desk.queued > desk.capacity:
                raise Refused(f"the queue is full, with {desk.capacity} requests; try again", status=429)
            await self._while_connected(request, send, await self._job(request))
            desk.metrics.answering.observe(time.perf_counter() - start)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            refused = _as_refusal(error)
            status = refused.status
            if self.streaming:
                await send({"type": "http.response.body", "body": replies.server_sent("error", refused.body)})
            else:
                await replies.refusal(refused)(scope, receive, send)
        finally:
            desk.queued -= 1
            desk.metrics.requests.labels(status).inc()

    async def _job(self, request: Request) -> Job:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                job = await (self._from_form if self.edit else self._from_json)(request)
        except TimeoutError:
            raise Refused(f"the body did not arrive in {UPLOAD_SECONDS} s", status=408) from None
        self.desk.loras.find([name for name, _ in job.loras])
        if self.edit:
            async with self.desk.decoding:
                await asyncio.to_thread(job.photos)
        return job

    async def _from_json(self, request: Request) -> Job:
        body = b"".join([chunk async for chunk in _limited(request, MOST_JSON_BYTES)])
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Refused(f"the body is not JSON ({error})") from None
        if not isinstance(fields, dict):
            raise Refused('the body is not an object, such as {"prompt": "a cat"}')
        return parse(fields)

    async def _from_form(self, request: Request) -> Job:
        if not request.headers.get("content-type", "").startswith("multipart/form-data"):
            raise Refused("an edit is sent as multipart/form-data, with the picture as a file in `image`")
        try:
            form = await MultiPartParser(
                request.headers, _limited(request, MOST_BODY_BYTES), max_files=4, max_fields=64
            ).parse()
        except (MultiPartException, ValueError) as error:
            raise Refused(f"the form cannot be read ({error})") from None
        try:
            images, masks = form.getlist("image") + form.getlist("image[]"), form.getlist("mask")
            files = [file for file in images + masks if isinstance(file, UploadFile)]
            if len(images) != 1 or len(masks) > 1 or len(files) != len(images + masks):
                raise Refused("an edit takes one uploaded file in `image`, and at most one in `mask`", "image")
            fields = {name: value for name, value in form.items() if name not in ("image", "image[]", "mask")}
            return parse(fields, *[await file.read() for file in files])
        finally:
            await form.close()

    async def _while_connected(self, request: Request, send: Send, job: Job) -> None:
        answering, leaving = (
            asyncio.create_task(self._answer(request, send, job)),
            asyncio.ensure_future(request.receive()),
        )
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
            answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, request: Request, send: Send, job: Job) -> None:
        desk, items = self.desk, []
        async with contextlib.aclosing(desk.backend.draw(job)) as pictures:
            async for picture in pictures:
                if picture.record:
                    desk.metrics.pictures.inc()
                    desk.metrics.drawing.observe(picture.seconds)
                if job.stream:
                    await self._stream(send, replies.event(job, picture))
                    continue
                name = desk.shelf.put(picture.data, job.output_format) if job.as_url else None
                items.append(replies.item(picture, name and f"{request.base_url}v1/pictures/{name}"))
        if job.stream:
            await send({"type": "http.response.body", "body": b""})
        else:
            body = json.dumps({"created": int(time.time()), "data": items} | replies.described(job, picture))
            await Response(body, media_type="application/json")(request.scope, request.receive, send)

    async def _stream(self, send: Send, event: bytes) -> None:
        """The status waits for the first event, so that an early error has its own."""
        if not self.streaming:
            self.streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": event, "more_body": True})


async def _limited(request: Request, most: int) -> AsyncGenerator[bytes, None]:
    too_large, size = Refused(f"the body is larger than {most >> 20} MiB", status=413), 0
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    async for chunk in request.stream():
        if (size := size + len(chunk)) > most:
            raise too_large
        yield chunk


def _as_refusal(error: Exception) -> Refused:
    if isinstance(error, Refused):
        return error
    if isinstance(error, InputError):
        return Refused(str(error))
    log.error("a request failed", exc_info=error)
    return Refused("the server failed; see its log", status=500)
