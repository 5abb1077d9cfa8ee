"""What the page asks of the server: to draw into the gallery, to browse that, and to fill its form."""

import asyncio
import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastapi import APIRouter
from PIL import Image
from starlette.requests import Request as HttpRequest
from starlette.responses import FileResponse, Response

from zimage.errors import InputError
from zimage.pictures.encoding import Encoding
from zimage.pictures.mask_marks import read_mask
from zimage.pictures.metadata import IMAGE_SETTINGS, Record, metadata_of, request_of, unknown_keys
from zimage.pictures.other_tools.reading import recipes_of
from zimage.pictures.other_tools.recipe import Recipe
from zimage.pictures.reading import open_image
from zimage.request.dialects import Dialect
from zimage.request.kinds import Choice, Switch
from zimage.request.request import Request
from zimage.serve import replies, uploads
from zimage.serve.bodies import ImagesBody
from zimage.serve.drawing import DrawingResponse
from zimage.serve.errors import ApiError
from zimage.serve.gallery import PAGE_SIZE, Details, Gallery
from zimage.serve.state import ServerState
from zimage.service.jobs import Progress

# Each preview holds the GPU up for a moment, so a picture that comes quickly gets none.
PREVIEWS: dict[str, Any] = {"previews": 3, "enlarge_previews": False, "preview_gap": 0.5}
# No other site may embed a picture, and no browser or proxy may keep a copy of it.
PRIVATE = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class PageDrawing(DrawingResponse):
    dialect = Dialect.PAGE

    def __init__(self, state: ServerState, gallery: Gallery) -> None:
        super().__init__(state)
        self.gallery = gallery

    async def receive(self, http: HttpRequest) -> uploads.Upload:
        return await uploads.receive_form(http, self.state.arriving)

    async def answer(self, http: HttpRequest, upload: uploads.Upload) -> None:
        state, body = self.state, ImagesBody.read(upload.fields)
        encoding = Encoding(".png", state.metadata)
        job = await self.job(body, upload, encoding=encoding, progress=True, **PREVIEWS)
        sources = list(job.request.images.values()) if state.metadata else []
        async with self.drawn(job) as arrivals:
            async for arrival in arrivals:
                if isinstance(arrival, Progress):
                    event = replies.server_sent("step", arrival._asdict())
                elif arrival.record is None:
                    event = replies.server_sent("preview", {"png": base64.b64encode(arrival.data).decode()})
                else:
                    name = await asyncio.to_thread(self.gallery.add, arrival.data, arrival.record["seed"], sources)
                    [entry] = _entries(self.gallery, {name: (arrival.size, arrival.record)}, state)
                    event = replies.server_sent("picture", entry)
                await self.stream(event)


def router(state: ServerState, gallery: Gallery) -> APIRouter:
    routes = APIRouter(prefix="/gallery", include_in_schema=False)

    @routes.post("/draw")
    async def draw() -> Response:
        return PageDrawing(state, gallery)

    @routes.get("/form")
    def form() -> dict[str, Any]:
        # The page's masks are white on black. It needs `mask_marks` only while it reads one from a file.
        plain = (each for each in Request.settings().values() if each.kind.is_plain and each.name != "mask_marks")
        fields = [
            {
                "name": each.as_field.name,
                "help": each.help,
                "needs": each.needs_one_of,
                "switch": isinstance(each.kind, Switch),
                "choices": each.kind.titles if isinstance(each.kind, Choice) else None,
            }
            for each in plain
        ]
        return {"fields": fields, "loras": list(state.loras.files.listing())}

    @routes.post("/settings")
    async def settings(http: HttpRequest) -> dict[str, Any] | None:
        """Returns the settings in a picture from anywhere, if it has any."""
        data = (await uploads.receive_form(http, state.arriving)).files.get("init_image", b"")
        async with state.decoding:
            return await asyncio.to_thread(_settings_in, data, state.loras.namer())

    @routes.post("/mask")
    async def mask(http: HttpRequest) -> dict[str, Any]:
        """Returns what a mask's file marks in a photo, as white on black for the brush to go on from."""
        upload = await uploads.receive_form(http, state.arriving)
        async with state.decoding:
            try:
                return await asyncio.to_thread(_marked_part, upload)
            except InputError as error:
                raise ApiError.of(error, Dialect.PAGE) from None

    @routes.get("/pictures")
    def pictures(search: str = "", favourites: bool = False, before: str | None = None) -> dict[str, Any]:
        names = gallery.page(search, favourites, before)
        entries = _entries(gallery, {name: gallery.details(name) for name in names}, state)
        return {"entries": entries, "more": len(names) == PAGE_SIZE}

    @routes.get("/pictures/{name}")
    def picture(name: str, small: bool = False) -> Response:
        if small:
            return Response(gallery.thumbnail(name), headers=PRIVATE, media_type="image/jpeg")
        return FileResponse(gallery.file(name), headers=PRIVATE, media_type="image/png")

    @routes.get("/sources/{sha256}")
    def source(sha256: str) -> Response:
        return FileResponse(gallery.source(sha256), headers=PRIVATE, media_type="application/octet-stream")

    @routes.delete("/pictures/{name}")
    def delete(name: str) -> dict[str, str]:
        return {"name": gallery.delete(name)}

    @routes.post("/pictures/{name_in_trash}/restore")
    def restore(name_in_trash: str) -> dict[str, Any]:
        name = gallery.restore(name_in_trash)
        [entry] = _entries(gallery, {name: gallery.details(name)}, state)
        return entry

    routes.put("/pictures/{name}/favourite")(gallery.set_favourite)
    return routes


def _marked_part(upload: uploads.Upload) -> dict[str, Any]:
    request = upload.decoded_into(Request(mask_marks=upload.fields.get("mask_marks")))
    if not (request.mask and request.init_image):
        raise InputError("a mask is read with its photo; send both")
    marked = read_mask(request.mask, request.init_image, request.mask_marks)
    # A new picture has none of the file's metadata, such as a colour profile that a browser would apply.
    grey = Image.frombytes("L", marked.mask.image.size, marked.mask.image.tobytes())
    return {"png": base64.b64encode(Encoding().encode(grey)).decode(), "is_cut_out": marked.is_cut_out}


def _entries(gallery: Gallery, details: Mapping[str, Details], state: ServerState) -> list[dict[str, Any]]:
    """Describes each picture, from its size and its record."""
    lora_name = state.loras.namer()
    return [
        {
            "name": name,
            "size": size,
            "favourite": gallery.is_favourite(name),
            "has_metadata": state.metadata,
            "settings": _settings_of(record, lora_name) if record else None,
        }
        for name, (size, record) in details.items()
    ]


def _settings_of(record: Record, lora_name: Callable[[str], str]) -> dict[str, Any]:
    loras = [(lora["name"], lora.get("strength", 1)) for lora in record.get("loras", [])]
    sources = {Request.settings()[key].as_field.name: record[key]["sha256"] for key in IMAGE_SETTINGS if key in record}
    return _for_the_form(request_of(record), loras, lora_name) | {"sources": sources, "lacking": unknown_keys(record)}


def _settings_in(data: bytes, lora_name: Callable[[str], str]) -> dict[str, Any] | None:
    metadata = metadata_of(open_image(io.BytesIO(data), "the file", uploads.MAX_UPLOADED_PIXELS), "the file")
    if metadata.record:
        return _settings_of(metadata.record, lora_name)
    try:
        recipes = recipes_of(metadata, "the file")
    except InputError as error:
        return {"error": Dialect.PAGE.respell(str(error))}
    if len(recipes) > 1:
        return {"error": "its graph saves several pictures, and does not say which one this is"}
    return _settings_of_recipe(recipes[0], lora_name) if recipes else None


def _settings_of_recipe(recipe: Recipe, lora_name: Callable[[str], str]) -> dict[str, Any]:
    lacking = [f"`{name}` ({reason})" for name, reason in recipe.needed.items()]
    lacking += [*(each.description for each in recipe.refused.values()), *recipe.differences]
    form = _for_the_form(recipe.request(), recipe.loras, lora_name)
    return form | {"sources": {}, "lacking": [Dialect.PAGE.respell(each) for each in lacking]}


def _for_the_form(
    request: Request, loras: Sequence[tuple[str, Any]], lora_name: Callable[[str], str]
) -> dict[str, Any]:
    """Every value is text, as the form holds it. A JavaScript number could not hold every seed."""
    spellings = {name: Request.settings()[name].as_field for name in request.given()}
    fields = {spelling.name: spelling.typed(getattr(request, name)) for name, spelling in spellings.items()}
    return {
        "fields": fields,
        "loras": [{"name": lora_name(name), "strength": str(strength)} for name, strength in loras],
    }
