"""AUTOMATIC1111's /sdapi/v1, as a translation into the same jobs."""

import asyncio
import base64
import json
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record, parameters_text
from zimage.request.dialects import Dialect
from zimage.request.kinds import Integer, Number, Switch, shown
from zimage.request.request import SAMPLER, SCHEDULER
from zimage.request.seeds import random_seed
from zimage.serve import uploads
from zimage.serve.bodies import MAX_COUNT, ImagesBody
from zimage.serve.drawing import DrawingResponse
from zimage.serve.errors import ApiError
from zimage.serve.state import Running, ServerState
from zimage.service.jobs import EncodedPicture, Job, Progress

# Clients send Stable Diffusion's settings whatever the model. Turbo is never wanted with more CFG than this.
MAX_TURBO_CFG = 3
SAME_FIELDS = ("prompt", "negative_prompt", "seed", "width", "height", "steps", "cfg_scale", "scheduler")
HIRES_FIELDS = {
    "hr_second_pass_steps": "hires_steps",
    "hr_sampler_name": "hires_sampler",
    "hr_scheduler": "hires_scheduler",
}
SAME_AS_FIRST_PASS = ("Use same sampler", "Use same scheduler")
SAMPLING_FIELDS = ("negative_prompt", "steps", "cfg_scale", "sampler", "scheduler", *HIRES_FIELDS.values())
# With any value but an empty one, these would change the picture. Every other unknown field is ignored.
LACKING = (
    "restore_faces",
    "tiling",
    "styles",
    "script_name",
    "alwayson_scripts",
    "refiner_checkpoint",
    "inpainting_mask_invert",
    "hr_resize_x",
    "hr_resize_y",
    "hr_prompt",
    "hr_checkpoint_name",
)


class Txt2Img(DrawingResponse):
    async def receive(self, http: HttpRequest) -> uploads.Upload:
        return await uploads.receive_json(http, self.state.arriving)

    async def answer(self, http: HttpRequest, upload: uploads.Upload) -> Response:
        if not isinstance(upload.fields, dict):
            raise ApiError('the body is not an object, such as {"prompt": "a cat"}')
        given = {name: value for name, value in upload.fields.items() if value not in (None, "")}
        if lacking := [name for name in LACKING if given.get(name)]:
            raise ApiError(f"zimage has no {lacking[0]}; leave it out", lacking[0])
        batch_size, batches = (
            Integer(1, MAX_COUNT).parse(name, given.get(name, 1)) for name in ("batch_size", "n_iter")
        )
        fields = self.fields(given, upload) | {"n": batch_size * batches}
        facts = await self.state.facts()
        if facts.variant == "turbo" and Number(0, 1000).parse("cfg_scale", fields.get("cfg_scale", 1)) > MAX_TURBO_CFG:
            fields = {name: value for name, value in fields.items() if name not in SAMPLING_FIELDS}
        body = ImagesBody.read(fields)
        encoding = Encoding(".png", self.state.metadata)
        pictures = await self._draw(await self.job(body, upload, encoding=encoding, progress=True))
        images = [base64.b64encode(picture.data).decode() for picture in pictures]
        reply = {"images": images, "parameters": fields, "info": json.dumps(_info(pictures))}
        return Response(json.dumps(reply), media_type="application/json")

    def fields(self, given: dict[str, Any], upload: uploads.Upload) -> dict[str, Any]:
        fields = {name: given[name] for name in SAME_FIELDS if name in given}
        if sampler := given.get("sampler_name") or given.get("sampler_index"):
            fields["sampler"] = sampler
        if given.get("subseed_strength"):
            subseed = given.get("subseed", -1)
            fields |= {
                "variation": given["subseed_strength"],
                "variation_seed": random_seed() if subseed == -1 else subseed,
            }
        if not upload.files and Switch().parse("enable_hr", given.get("enable_hr", False)):
            fields |= {"hires": given.get("hr_scale", 2), "hires_strength": given.get("denoising_strength")}
            own = {ours: given.get(theirs) for theirs, ours in HIRES_FIELDS.items()}
            fields |= {name: value for name, value in own.items() if value not in SAME_AS_FIRST_PASS}
        return fields

    async def _draw(self, job: Job) -> list[EncodedPicture]:
        """After an interrupt, it returns the pictures that were finished."""
        pictures: list[EncodedPicture] = []

        async def collect() -> None:
            async with self.drawn(job) as arrivals:
                async for arrival in arrivals:
                    if isinstance(arrival, Progress):
                        running.progress = arrival
                    else:
                        pictures.append(arrival)

        running = Running(asyncio.create_task(collect()), job.count)
        self.state.running.append(running)
        try:
            await asyncio.wait([running.task])
            if not running.task.cancelled():
                running.task.result()
            return pictures
        finally:
            running.task.cancel()
            self.state.running.remove(running)


class Img2Img(Txt2Img):
    async def receive(self, http: HttpRequest) -> uploads.Upload:
        fields = (await uploads.receive_json(http, self.state.arriving, uploads.MAX_FORM_BYTES)).fields
        photos = fields.pop("init_images", None) if isinstance(fields, dict) else None
        if not isinstance(photos, list) or len(photos) != 1:
            raise ApiError("init_images must list one picture, in base64", "init_images")
        texts = {"init_image": photos[0]} | ({"mask": mask} if (mask := fields.pop("mask", None)) else {})
        return uploads.Upload(fields, {name: _decoded(text) for name, text in texts.items()})

    def fields(self, given: dict[str, Any], upload: uploads.Upload) -> dict[str, Any]:
        fields = super().fields(given, upload) | {"strength": given.get("denoising_strength")}
        if "mask" in upload.files and Switch().parse("inpaint_full_res", given.get("inpaint_full_res", False)):
            fields |= {"only_masked": True, "mask_padding": given.get("inpaint_full_res_padding")}
        return fields


def _decoded(text: Any) -> bytes:
    try:
        return base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
    except (ValueError, AttributeError):
        raise ApiError(f"the picture {shown(text)} is not base64", "init_images") from None


def _info(pictures: list[EncodedPicture]) -> dict[str, Any]:
    """Says what was really used."""
    records: list[Record] = [picture.record for picture in pictures if picture.record]
    if not records:
        return {"infotexts": [], "all_seeds": []}
    first = records[0]
    return {name: first[name] for name in ("prompt", "negative_prompt", "seed", "steps")} | {
        "width": pictures[0].size[0],
        "height": pictures[0].size[1],
        "cfg_scale": first["guidance"] + 1,
        "sampler_name": SAMPLER.titles[first.get("sampler", "euler")],
        "comments": " ".join(map(Dialect.API.respell, pictures[0].notices)),
        "all_seeds": [record["seed"] for record in records],
        "infotexts": list(map(parameters_text, records)),
    }


def router(state: ServerState, model: str) -> APIRouter:
    routes = APIRouter(prefix="/sdapi/v1", tags=["AUTOMATIC1111"])
    constants: dict[str, Any] = {
        "sd-models": [{"title": model, "model_name": model, "hash": None, "sha256": None, "filename": model}],
        "options": {"sd_model_checkpoint": model, "sd_vae": "Automatic", "samples_format": "png"},
        "samplers": [{"name": title, "aliases": [name], "options": {}} for name, title in SAMPLER.titles.items()],
        "schedulers": [{"name": name, "label": title} for name, title in SCHEDULER.titles.items()],
        "upscalers": [{"name": "Lanczos", "scale": 4}],
        "latent-upscale-modes": [],
        "sd-vae": [],
        "scripts": {"txt2img": [], "img2img": []},
    }
    for path, value in constants.items():
        routes.get(f"/{path}", name=path)(_returning(value))

    @routes.post("/txt2img")
    async def txt2img() -> Response:
        return Txt2Img(state)

    @routes.post("/img2img")
    async def img2img() -> Response:
        return Img2Img(state)

    @routes.post("/options")
    async def set_options() -> None:
        """Clients choose the model so. There is only one, and nothing else can be set."""

    @routes.get("/loras")
    def loras() -> list[dict[str, str]]:
        return [{"name": name, "alias": name} for name in state.loras.files.listing()]

    @routes.get("/progress")
    async def progress() -> dict[str, Any]:
        now, count = (state.running[0].progress, state.running[0].count) if state.running else (None, 1)
        steps = {"sampling_step": now.step if now else 0, "sampling_steps": now.steps if now else 0}
        return {
            "progress": (now.picture + now.step / now.steps) / count if now else 0,
            "eta_relative": 0,
            "state": steps | {"job_count": len(state.running), "interrupted": False, "skipped": False},
            "current_image": None,
        }

    @routes.post("/interrupt")
    async def interrupt() -> None:
        for running in state.running[:1]:
            running.task.cancel()

    return routes


def _returning(value: Any) -> Any:
    return lambda: value
