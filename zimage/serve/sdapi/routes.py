"""The routes of /sdapi/v1."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from zimage.request.request import SAMPLER, SCHEDULER
from zimage.serve import uploads
from zimage.serve.sdapi.drawing import Img2Img, Txt2Img
from zimage.serve.sdapi.fields import check_options, given_fields
from zimage.serve.state import ServerState


def router(state: ServerState, model: str) -> APIRouter:
    routes = APIRouter(prefix="/sdapi/v1", tags=["AUTOMATIC1111"])
    schedulers = {"automatic": "Automatic", **SCHEDULER.titles}
    constants: dict[str, Any] = {
        "sd-models": [{"title": model, "model_name": model, "hash": None, "sha256": None, "filename": model}],
        "options": {"sd_model_checkpoint": model, "sd_vae": "Automatic", "samples_format": "png"},
        "samplers": [{"name": title, "aliases": [name], "options": {}} for name, title in SAMPLER.titles.items()],
        "schedulers": [{"name": name, "label": title} for name, title in schedulers.items()],
        "upscalers": [{"name": "Lanczos", "scale": 4}],
        "latent-upscale-modes": [],
        "sd-vae": [],
        "scripts": {"txt2img": [], "img2img": []},
    }
    for path, value in constants.items():
        routes.get(f"/{path}", name=path)(_returning(value))

    @routes.post("/txt2img")
    async def txt2img() -> Response:
        return Txt2Img(state, model)

    @routes.post("/img2img")
    async def img2img() -> Response:
        return Img2Img(state, model)

    @routes.post("/options")
    async def set_options(http: HttpRequest) -> None:
        """No option has a second value here, so there is nothing to store. One that asks for a change is refused."""
        body = (await uploads.receive_json(http, state.arriving)).fields
        check_options(given_fields(body, "the body"), model)

    @routes.get("/loras")
    def loras() -> list[dict[str, str]]:
        return [{"name": name, "alias": name, "path": name} for name in state.loras.files.listing()]

    @routes.get("/progress")
    async def progress() -> dict[str, Any]:
        share, step, steps = 0.0, 0, 0
        if state.running and state.running[0].progress:
            picture, step, steps = state.running[0].progress
            share = (picture + step / steps) / state.running[0].count
        job = {"sampling_step": step, "sampling_steps": steps, "job_count": len(state.running)}
        return {
            "progress": share,
            "eta_relative": 0,
            "state": job | {"interrupted": False, "skipped": False},
            "current_image": None,
        }

    @routes.post("/interrupt")
    async def interrupt() -> None:
        if state.running:
            state.running[0].task.cancel()

    return routes


def _returning(value: Any) -> Callable[[], Any]:
    return lambda: value
