"""One request for pictures, from its body to the last byte of its answer. Each API says how to read and to answer."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from zimage.request.dialects import Dialect
from zimage.request.lora_tags import with_tagged_loras
from zimage.request.request import Request
from zimage.request.seeds import consecutive_seeds
from zimage.serve import replies, request_log
from zimage.serve.bodies import JOB_LIMITS, MAX_LORAS, OpenAiFields
from zimage.serve.errors import ApiError
from zimage.serve.state import ServerState
from zimage.serve.uploads import Upload
from zimage.service.jobs import EncodedPicture, Job, Progress


class DrawingResponse(Response):
    """As a response of its own it has the connection throughout, so it sees the client leave at any moment."""

    dialect = Dialect.API

    def __init__(self, state: ServerState) -> None:
        super().__init__()
        self.state = state
        self.streaming = False

    async def receive(self, http: HttpRequest) -> Upload:
        raise NotImplementedError

    async def answer(self, http: HttpRequest, upload: Upload) -> Response | None:
        """Returns the whole answer, or None after streaming it."""
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, self.send = self.state, send
        http = HttpRequest(scope, receive)
        start = time.perf_counter()
        line = request_log.current.get()
        try:
            state.require_room()
            upload = await self.receive(http)
            with state.place():
                await _while_connected(http, self._respond(http, upload))
            state.metrics.answering.observe(time.perf_counter() - start)
        except ClientDisconnect:
            line.status = request_log.CLIENT_LEFT
        except Exception as error:
            failure = state.explain(error, self.dialect)
            if self.streaming:
                failure.add_to_log()
                await send({"type": "http.response.body", "body": replies.server_sent("error", failure.body)})
            else:
                await failure.respond()(scope, receive, send)
        finally:
            state.metrics.requests.labels(line.status).inc()

    async def stream(self, event: bytes) -> None:
        """The status waits for the first event, so that an early error has its own."""
        if not self.streaming:
            self.streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.send({"type": "http.response.body", "body": event, "more_body": True})

    async def _respond(self, http: HttpRequest, upload: Upload) -> None:
        if response := await self.answer(http, upload):
            await response(http.scope, http.receive, self.send)
        else:
            await self.send({"type": "http.response.body", "body": b""})


async def job_of(state: ServerState, body: OpenAiFields, upload: Upload, **details: Any) -> Job:
    """Returns a job within the server's limits. `details` are other fields of `Job`."""
    settings = body.settings()
    settings["loras"] = state.loras.find(body.lora_strengths())
    settings["seed"] = consecutive_seeds(settings.get("seed"), body.n)[0]
    request = with_tagged_loras(Request(**settings), state.loras.file)
    if upload.files:
        request = await state.decode(functools.partial(upload.attached_to, request))
    if len(request.loras or ()) > MAX_LORAS:
        raise ApiError(f"there are more than {MAX_LORAS} LoRAs; leave some out", "loras")
    request.check()
    return Job(request=request, count=body.n, limits=JOB_LIMITS, **details)


def drawn(state: ServerState, job: Job) -> contextlib.aclosing[AsyncGenerator[EncodedPicture | Progress, None]]:
    """Leaving the context cancels what is not yet drawn."""
    return contextlib.aclosing(_counted(state, job))


async def _counted(state: ServerState, job: Job) -> AsyncGenerator[EncodedPicture | Progress, None]:
    line, start = request_log.current.get(), time.perf_counter()
    async with contextlib.aclosing(state.backend.draw(job)) as arrivals:
        async for arrival in arrivals:
            if isinstance(arrival, EncodedPicture) and arrival.record:
                state.metrics.pictures.inc()
                state.metrics.drawing.observe(arrival.seconds)
                if not line.pictures:
                    line.waiting_seconds = time.perf_counter() - start - arrival.seconds
                line.pictures += 1
                line.drawing_seconds += arrival.seconds
            yield arrival


async def _while_connected(http: HttpRequest, work: Coroutine[Any, Any, None]) -> None:
    working = asyncio.create_task(work)
    leaving = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        leaving.cancel()
