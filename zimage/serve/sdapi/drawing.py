"""txt2img and img2img."""

import asyncio
import base64
import json
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from zimage.errors import InputError
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record, parameters_text
from zimage.request.kinds import shown
from zimage.request.request import SAMPLER, SCHEDULER
from zimage.serve import uploads
from zimage.serve.bodies import ImagesBody
from zimage.serve.drawing import DrawingResponse, drawn, job_of
from zimage.serve.errors import ApiError
from zimage.serve.sdapi.translation import Translation
from zimage.serve.state import Running, ServerState
from zimage.service.jobs import EncodedPicture, Job, Progress


class Txt2Img(DrawingResponse):
    def __init__(self, state: ServerState, model: str) -> None:
        super().__init__(state)
        self.model = model

    async def receive(self, http: HttpRequest) -> uploads.Upload:
        upload = await uploads.receive_json(http, self.state.arriving)
        for name in ("init_images", "mask"):
            if isinstance(upload.fields, dict) and upload.fields.get(name):
                raise ApiError(f"txt2img takes no {name}; send this to img2img", name)
        return upload

    async def answer(self, http: HttpRequest, upload: uploads.Upload) -> Response:
        facts = await self.state.facts()
        translation = Translation(upload.fields, upload.files, facts.variant, self.model)
        body, encoding = ImagesBody.read(translation.fields), Encoding(".png", self.state.metadata)
        try:
            pictures = await self._draw(await job_of(self.state, body, upload, encoding=encoding, progress=True))
        except InputError as error:
            raise ApiError(translation.respell(str(error)), translation.field_of(str(error))) from None
        info = _info(pictures, self.model)
        info["comments"] = translation.comments(pictures[0].notices if pictures else ())
        images = [base64.b64encode(picture.data).decode() for picture in pictures]
        reply = {"images": images, "parameters": translation.fields, "info": json.dumps(info)}
        return Response(json.dumps(reply), media_type="application/json")

    async def _draw(self, job: Job) -> list[EncodedPicture]:
        """After an interrupt, it returns the pictures that were finished."""
        pictures: list[EncodedPicture] = []

        async def collect() -> None:
            async with drawn(self.state, job) as arrivals:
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
        files = {"init_image": _decoded(photos[0], "init_images")}
        if mask := fields.pop("mask", None):
            files["mask"] = _decoded(mask, "mask")
        return uploads.Upload(fields, files, layer_marks="opaque")


def _decoded(text: Any, name: str) -> bytes:
    """The text may be a data URL, and may have line breaks."""
    try:
        return base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
    except (ValueError, AttributeError):
        raise ApiError(f"the picture {shown(text)} in {name} is not base64", name) from None


def _info(pictures: list[EncodedPicture], model: str) -> dict[str, Any]:
    """Says what was really used, under AUTOMATIC1111's names."""
    records: list[Record] = [picture.record for picture in pictures if picture.record]
    info = {"all_seeds": [record["seed"] for record in records], "infotexts": list(map(parameters_text, records))}
    if not records:
        return info
    first, (width, height) = records[0], pictures[0].size
    return info | {
        **{name: first[name] for name in ("prompt", "negative_prompt", "seed", "steps")},
        "width": width,
        "height": height,
        "cfg_scale": first["guidance"] + 1,
        "distilled_cfg_scale": first["shift"],
        "sampler_name": SAMPLER.titles[first.get("sampler", "euler")],
        "scheduler": SCHEDULER.titles[first.get("scheduler", "even")],
        "denoising_strength": first.get("strength", first.get("hires_strength")),
        "hr_upscaler": "Lanczos" if "hires" in first else None,
        "subseed": first.get("variation_seed", -1),
        "subseed_strength": first.get("variation", 0),
        "sd_model_name": model,
        "zimage": first,
    }
