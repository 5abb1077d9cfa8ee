"""Reads a request's body, within limits of size and time."""

import asyncio
import io
import json
import re
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from zimage.pictures.encoding import Encoding
from zimage.pictures.masks import holes
from zimage.pictures.reading import decode, open_image, upright
from zimage.request.inputs import InputImage
from zimage.serve.errors import ApiError

UPLOAD_SECONDS = 120
MAX_JSON_BYTES = 1 << 20
MAX_FORM_BYTES = 32 << 20
MAX_ARRIVING_BYTES = 512 << 20
MAX_UPLOADED_PIXELS = 50_000_000
# Fewer clear pixels than this are left by an editor, and mark nothing.
MIN_HOLE_SHARE = 0.001


class Upload(NamedTuple):
    fields: Any
    image: bytes | None = None
    mask: bytes | None = None

    def images(self) -> dict[str, Any]:
        """Returns the request's pictures, checked but not kept decoded. With no mask, any hole in the photo is one."""
        if self.image is None:
            return {}
        photo = _opened(self.image, "image")
        images = {"init_image": InputImage.from_bytes(self.image)}
        if self.mask is not None:
            _opened(self.mask, "mask")
            images["mask"] = InputImage.from_bytes(self.mask, "the mask")
            decode("mask", images["mask"])
        elif photo.has_transparency_data and np.mean(np.asarray(hole := holes(upright(photo))) >= 128) > MIN_HOLE_SHARE:
            images["mask"] = InputImage.from_bytes(Encoding().encode(hole))
        return images


def _opened(data: bytes, name: str) -> Image.Image:
    return open_image(io.BytesIO(data), f"the {name}", MAX_UPLOADED_PIXELS)


class Arriving(dict[object, int]):
    """The bytes so far of each body that is on its way. A stalled one holds only those."""


async def receive(request: Request, edit: bool, arriving: Arriving) -> Upload:
    key = object()

    async def chunks(max_bytes: int) -> AsyncGenerator[bytes, None]:
        async for chunk in _limited(request, max_bytes):
            arriving[key] = arriving.get(key, 0) + len(chunk)
            if sum(arriving.values()) > MAX_ARRIVING_BYTES:
                raise ApiError("too many uploads are under way; try again", status=429)
            yield chunk

    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            return await (_from_form(request, chunks(MAX_FORM_BYTES)) if edit else _from_json(chunks(MAX_JSON_BYTES)))
    except TimeoutError:
        raise ApiError(f"the body did not arrive in {UPLOAD_SECONDS} s", status=408) from None
    finally:
        arriving.pop(key, None)


async def _from_json(chunks: AsyncGenerator[bytes, None]) -> Upload:
    body = b"".join([chunk async for chunk in chunks])
    try:
        return Upload(json.loads(body))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not JSON ({error})") from None


async def _from_form(request: Request, chunks: AsyncGenerator[bytes, None]) -> Upload:
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise ApiError("an edit is sent as multipart/form-data, with the picture as a file in `image`")
    parser = MultiPartParser(request.headers, chunks, max_files=17, max_fields=64)
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(f"the form cannot be read ({error})") from None
    try:
        images = form.getlist("image") + form.getlist("image[]")
        masks = form.getlist("mask")
        files = [file for file in images + masks if isinstance(file, UploadFile)]
        if not images or len(masks) > 1 or len(files) != len(images + masks):
            raise ApiError("an edit takes one uploaded file in `image`, and at most one in `mask`", "image")
        files = files[len(images) - 1 :]  # A chat sends its recent pictures, and means the newest.
        fields = _nested([item for item in form.multi_items() if item[0] not in ("image", "image[]", "mask")])
        return Upload(fields, *[await file.read() for file in files])
    finally:
        await form.close()


def _nested(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """OpenAI's client spells a list as `name[]`, and a list of objects as `name[][key]`."""
    fields: dict[str, Any] = {}
    lists: dict[str, list[Any]] = {}
    for name, value in items:
        if not (match := re.fullmatch(r"(\w+)\[\](?:\[(\w+)\])?", name)):
            fields[name] = value
            continue
        entries, key = lists.setdefault(match[1], []), match[2]
        if key and entries and isinstance(entries[-1], dict) and key not in entries[-1]:
            entries[-1][key] = value
        else:
            entries.append({key: value} if key else value)
    return fields | lists


async def _limited(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(f"the body is larger than {max_bytes >> 20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > max_bytes:
            raise too_large
        yield chunk
