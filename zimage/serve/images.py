"""OpenAI's two requests for pictures."""

import json
import time

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from zimage.pictures.encoding import Encoding
from zimage.serve import replies, uploads
from zimage.serve.bodies import ImagesBody
from zimage.serve.drawing import DrawingResponse, drawn, job_of
from zimage.serve.errors import ApiError
from zimage.service.jobs import EncodedPicture


class Generation(DrawingResponse):
    async def receive(self, http: HttpRequest) -> uploads.Upload:
        return await uploads.receive_json(http, self.state.arriving)

    async def answer(self, http: HttpRequest, upload: uploads.Upload) -> Response | None:
        body = ImagesBody.read(upload.fields)
        job = await job_of(
            self.state,
            body,
            upload,
            encoding=Encoding(f".{body.output_format}", self.state.metadata, body.output_compression),
            previews=body.partial_images if body.stream else 0,
        )
        items = []
        async with drawn(self.state, job) as pictures:
            async for picture in pictures:
                assert isinstance(picture, EncodedPicture)
                described = replies.described(job, picture)
                if body.stream:
                    await self.stream(replies.event(job, picture))
                elif body.response_format == "url":
                    name = self.state.store.put(picture.data, body.output_format)
                    items.append(replies.item(picture, f"{http.base_url}v1/pictures/{name}"))
                else:
                    items.append(replies.item(picture))
        if body.stream:
            return None
        return Response(
            json.dumps({"created": int(time.time()), "data": items} | described), media_type="application/json"
        )


class Edit(Generation):
    async def receive(self, http: HttpRequest) -> uploads.Upload:
        upload = await uploads.receive_form(http, self.state.arriving)
        if not upload.files.keys() & {"init_image", "control_image"}:
            raise ApiError("an edit takes an uploaded file in `image` or `control_image`", "image")
        return upload._replace(layer_marks="clear", holes_are_mask=True)
