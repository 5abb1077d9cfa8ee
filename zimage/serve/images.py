"""One request for pictures, from its body to the last byte of its answer."""

import asyncio
import contextlib
import json
import time
from collections.abc import Coroutine
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from zimage.pictures.encoding import Encoding
from zimage.request.lora_tags import with_tagged_loras
from zimage.request.request import Request
from zimage.request.seeds import consecutive_seeds
from zimage.serve import replies, uploads
from zimage.serve.bodies import MAX_LORAS, MAX_OUTPUT_PIXELS, MAX_PIXELS, ImagesBody, OpenAiFields
from zimage.serve.errors import ApiError
from zimage.serve.state import ServerState
from zimage.service.jobs import Job

CLIENT_LEFT = 499


class ImagesResponse(Response):
    """As a response of its own it has the connection throughout, so it sees the client leave at any moment."""

    def __init__(self, state: ServerState, edit: bool) -> None:
        super().__init__()
        self.state, self.edit = state, edit
        self.streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self.state
        http = HttpRequest(scope, receive)
        start = time.perf_counter()
        status = 200
        try:
            state.require_room()
            upload = await uploads.receive(http, self.edit, state.arriving)
            with state.place():
                body = ImagesBody.read(upload.fields)
                await _while_connected(http, self._answer(http, send, body, await self._job(body, upload)))
            state.metrics.answering.observe(time.perf_counter() - start)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            failure = ApiError.of(error)
            failure.message = state.loras.hide_path(failure.message)
            status = failure.status
            if self.streaming:
                await send({"type": "http.response.body", "body": replies.server_sent("error", failure.body)})
            else:
                await failure.response(scope, receive, send)
        finally:
            state.metrics.requests.labels(status).inc()

    async def _job(self, body: OpenAiFields, upload: uploads.Upload) -> Job:
        settings = body.settings()
        settings["loras"] = self.state.loras.find(body.lora_strengths())
        settings["seed"] = consecutive_seeds(settings.get("seed"), body.n)[0]
        if self.edit:
            async with self.state.decoding:
                settings |= await asyncio.to_thread(upload.images)
        request = with_tagged_loras(Request(**settings), self.state.loras.file)
        if len(request.loras or ()) > MAX_LORAS:
            raise ApiError(f"there are more than {MAX_LORAS} LoRAs; leave some out", "loras")
        request.check_combination()
        return Job(
            request=request,
            count=body.n,
            encoding=Encoding(f".{body.output_format}", self.state.metadata, body.output_compression),
            previews=body.partial_images if body.stream else 0,
            max_pixels=MAX_PIXELS,
            max_output_pixels=MAX_OUTPUT_PIXELS,
        )

    async def _answer(self, http: HttpRequest, send: Send, body: OpenAiFields, job: Job) -> None:
        state = self.state
        items = []
        async with contextlib.aclosing(state.backend.draw(job)) as pictures:
            async for picture in pictures:
                if picture.record:
                    state.metrics.pictures.inc()
                    state.metrics.drawing.observe(picture.seconds)
                if body.stream:
                    await self._stream(send, replies.event(job, picture))
                elif body.response_format == "url":
                    name = state.store.put(picture.data, body.output_format)
                    items.append(replies.item(picture, f"{http.base_url}v1/pictures/{name}"))
                else:
                    items.append(replies.item(picture))
        if body.stream:
            await send({"type": "http.response.body", "body": b""})
        else:
            answer = json.dumps({"created": int(time.time()), "data": items} | replies.described(job, picture))
            await Response(answer, media_type="application/json")(http.scope, http.receive, send)

    async def _stream(self, send: Send, event: bytes) -> None:
        """The status waits for the first event, so that an early error has its own."""
        if not self.streaming:
            self.streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": event, "more_body": True})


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
