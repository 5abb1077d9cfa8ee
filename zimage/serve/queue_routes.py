"""The routes by which the page adds to its queue, and stops or resumes what is in it."""

import asyncio
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from zimage.request.dialects import Dialect
from zimage.serve import page_settings, uploads
from zimage.serve.drawing import job_of
from zimage.serve.errors import ApiError
from zimage.serve.page_queue import PageQueue
from zimage.serve.replies import private_picture


def add_routes(routes: APIRouter, queue: PageQueue) -> None:
    state = queue.state

    @routes.post("/queue", status_code=202)
    async def add(http: HttpRequest) -> dict[str, list[str]]:
        queue.require_room()
        upload = await uploads.receive_form(http, state.arriving)
        job = await job_of(state, page_settings.body_of(upload), upload)
        notices = await state.backend.check(job)
        await queue.add(job.request, job.count, has_told_notices=bool(notices))
        return {"notices": list(map(Dialect.PAGE.respell, notices))}

    @routes.post("/queue/resume")
    async def resume() -> None:
        queue.start(queue.in_state("paused"))

    @routes.post("/queue/{name}/retry")
    async def retry(name: str) -> None:
        if (prompt := queue.get(name)).state == "failed":
            queue.start([prompt])

    @routes.delete("/queue/{name}")
    async def stop(name: str) -> None:
        """A prompt may finish, or be stopped in another tab, just before this arrives. That is no error."""
        if prompt := queue.prompts.get(name):
            await queue.remove(prompt)

    @routes.get("/queue/{name}")
    async def settings(name: str) -> dict[str, Any]:
        """Returns the settings of the pictures that are not yet drawn."""
        prompt = queue.get(name)
        request, left = prompt.request.nth(prompt.drawn), prompt.count - prompt.drawn
        form = await asyncio.to_thread(page_settings.of_request, request, state.loras.namer())
        if left > 1:
            form["fields"]["n"] = str(left)
        return form

    @routes.get("/queue/{name}/preview")
    async def preview(name: str) -> Response:
        if not (data := queue.get(name).preview):
            raise ApiError("that prompt has no preview now", status=404)
        return private_picture(data, "png")
