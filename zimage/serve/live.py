"""Live: a picture that goes straight to one tab, and is saved only if that tab sends it back to be kept.

The server holds nothing between the two, so the picture that is kept is the very file that was shown.
"""

import io
import json

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import metadata_of
from zimage.pictures.reading import open_image
from zimage.request.dialects import Dialect
from zimage.request.inputs import InputImage
from zimage.request.seeds import SEED
from zimage.serve import page_settings, uploads
from zimage.serve.bodies import MAX_OUTPUT_PIXELS
from zimage.serve.changes import PictureChange
from zimage.serve.drawing import DrawingResponse, drawn, job_of
from zimage.serve.errors import ApiError
from zimage.serve.page_queue import PageQueue
from zimage.serve.replies import private_picture
from zimage.service.jobs import EncodedPicture

# This holds the largest picture, at three bytes a pixel, and the files that it was made from.
MAX_KEPT_BYTES = 256 << 20


class LiveDrawing(DrawingResponse):
    """It waits its turn as any request does. A tab cancels it by closing the connection."""

    dialect = Dialect.PAGE

    async def receive(self, http: HttpRequest) -> uploads.Upload:
        return await uploads.receive_form(http, self.state.arriving)

    async def answer(self, http: HttpRequest, upload: uploads.Upload) -> Response:
        body = page_settings.body_of(upload)
        if body.n != 1:
            raise ApiError("Live draws one picture at a time; leave the count out")
        # Without `progress`, every step would be queued on the GPU at once, and none could be cancelled.
        job = await job_of(self.state, body, upload, encoding=Encoding(".png", self.state.metadata), progress=True)
        async with drawn(self.state, job) as arrivals:
            [picture] = [each async for each in arrivals if isinstance(each, EncodedPicture)]
        response = private_picture(picture.data, "png")
        response.headers["X-Notices"] = json.dumps(list(map(Dialect.PAGE.respell, picture.notices)))
        return response


def add_routes(routes: APIRouter, queue: PageQueue) -> None:
    state = queue.state

    @routes.post("/live")
    async def draw() -> Response:
        return LiveDrawing(state)

    @routes.post("/live/keep")
    async def keep(http: HttpRequest) -> dict[str, str]:
        upload = await uploads.receive_form(
            http, state.arriving, MAX_KEPT_BYTES, uploads.FILE_FIELDS | {"picture": "picture"}
        )
        name = await state.decode(lambda: save(upload))
        queue.changes.announce(PictureChange(name))
        return {"name": name}

    def save(upload: uploads.Upload) -> str:
        data = upload.files.get("picture", b"")
        picture = open_image(io.BytesIO(data), "the picture", MAX_OUTPUT_PIXELS)
        record = metadata_of(picture, "the picture").record or {}
        seed = SEED.parse("seed", upload.fields.get("seed"))
        if picture.format != "PNG" or seed is None:
            raise ApiError("Keep takes the PNG that Live drew, and its seed")
        if record and not state.metadata:
            raise ApiError("this picture holds its prompt, but the server now has --no-metadata; draw it again")
        sources = [InputImage.from_bytes(file) for name, file in upload.files.items() if name in record]
        return queue.gallery.add(data, seed, sources)
