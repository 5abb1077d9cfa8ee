"""All that the page asks of the server. The routes in this file fill its form."""

import base64
import io
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter
from PIL import Image
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from zimage.errors import InputError
from zimage.pictures.encoding import Encoding
from zimage.pictures.mask_marks import read_mask
from zimage.pictures.metadata import metadata_of
from zimage.pictures.other_tools.reading import recipes_of
from zimage.pictures.reading import open_image
from zimage.request.dialects import Dialect
from zimage.request.request import Request
from zimage.serve import gallery_routes, live, page_settings, queue_routes, uploads
from zimage.serve.page_queue import PageQueue
from zimage.serve.replies import private_picture
from zimage.serve.thumbnails import small_copy
from zimage.serve.trigger_words import trigger_words

Result = TypeVar("Result")
EDITOR_SIDE = 1024


def router(queue: PageQueue) -> APIRouter:
    state, routes = queue.state, APIRouter(prefix="/gallery", include_in_schema=False)
    for module in (gallery_routes, queue_routes, live):
        module.add_routes(routes, queue)

    async def with_picture(http: HttpRequest, work: Callable[[Image.Image], Result]) -> Result:
        """Works on an uploaded picture, off the event loop."""
        file = io.BytesIO((await uploads.receive_form(http, state.arriving)).files.get("init_image", b""))
        return await state.decode(lambda: work(open_image(file, "the file", uploads.MAX_UPLOADED_PIXELS)))

    @routes.get("/form")
    def form() -> dict[str, Any]:
        return {
            "fields": page_settings.form_fields(),
            "defaults": page_settings.SLIDER_DEFAULTS,
            "loras": [
                {"name": name, "trigger_words": trigger_words(file)}
                for name, file in state.loras.files.listing().items()
            ],
            "has_metadata": state.metadata,
        }

    @routes.post("/photo")
    async def photo(http: HttpRequest) -> Response:
        """Returns a photo as the model will see it. Browsers differ in what they can open, and in how they turn it."""
        return private_picture(await with_picture(http, lambda picture: small_copy(picture, EDITOR_SIDE)), "jpeg")

    @routes.post("/settings")
    async def settings(http: HttpRequest) -> dict[str, Any] | None:
        """Returns the settings in a picture from anywhere, if it has any."""
        return await with_picture(http, lambda picture: _settings_in(picture, state.loras.namer()))

    @routes.post("/mask")
    async def mask(http: HttpRequest) -> dict[str, Any]:
        """Returns what a mask's file marks in a photo, as white on black for the brush to go on from."""
        upload = await uploads.receive_form(http, state.arriving)
        return await state.decode(lambda: _marked_part(upload))

    return routes


def _marked_part(upload: uploads.Upload) -> dict[str, Any]:
    request = upload.decoded_into(Request(mask_marks=upload.fields.get("mask_marks")))
    if not (request.mask and request.init_image):
        raise InputError("a mask is read with its photo; send both")
    marked = read_mask(request.mask, request.init_image, request.mask_marks)
    # A new picture has none of the file's metadata, such as a colour profile that a browser would apply.
    grey = Image.frombytes("L", marked.mask.image.size, marked.mask.image.tobytes())
    return {"png": base64.b64encode(Encoding().encode(grey)).decode(), "is_cut_out": marked.is_cut_out}


def _settings_in(picture: Image.Image, lora_name: page_settings.LoraNamer) -> dict[str, Any] | None:
    try:
        metadata = metadata_of(picture, "the file")
        if metadata.record:
            return page_settings.of_record(metadata.record, lora_name)
        recipes = recipes_of(metadata, "the file")
    except InputError as error:
        return {"error": Dialect.PAGE.respell(str(error))}
    if len(recipes) > 1:
        return {"error": "its graph saves several pictures, and does not say which one this is"}
    return page_settings.of_recipe(recipes[0], lora_name) if recipes else None
