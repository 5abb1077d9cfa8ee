"""Reads a request's body, within limits of size and time."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request as HttpRequest

from zimage.pictures.reading import check_mask, decode, decode_images
from zimage.request.inputs import InputImage
from zimage.request.request import Request
from zimage.serve.errors import ApiError

UPLOAD_SECONDS = 120
MAX_JSON_BYTES = 1 << 20
MAX_FORM_BYTES = 32 << 20
MAX_ARRIVING_BYTES = 512 << 20
MAX_UPLOADED_PIXELS = 50_000_000
# A smaller share of clear pixels is an image editor's accident, and not a hole to repaint.
MIN_HOLE_SHARE = 0.001
# The setting that each of a form's files fills.
FILE_FIELDS = {"image": "init_image", "image[]": "init_image", "mask": "mask", "control_image": "control_image"}


class Upload(NamedTuple):
    fields: Any
    files: dict[str, bytes] = {}
    layer_marks: str | None = None
    """Which part this API repaints of a mask that has a clear part, unless the request gives `mask_marks`."""
    holes_are_mask: bool = False
    """Whether a hole in the photo serves as the mask when none is sent, as in OpenAI's API."""

    def decoded_into(self, request: Request) -> Request:
        """Returns the request with the uploaded pictures, decoded."""
        images: dict[str, Any] = {}
        for name, data in self.files.items():
            file = InputImage.from_bytes(data, f"the {name.replace('init_', '')}")
            images[name] = decode(name, file, MAX_UPLOADED_PIXELS)
        photo = images.get("init_image")
        if self.holes_are_mask and "mask" not in images and photo and _has_hole(photo):
            images["mask"] = decode("mask", replace(photo, pixels=None))
        request = decode_images(replace(request, **images))
        if request.mask and request.mask.image.mode == "RGBA":
            return replace(request, mask_marks=request.mask_marks or self.layer_marks)
        return request

    def attached_to(self, request: Request) -> Request:
        """Returns the request with the uploaded pictures. They are checked, but wait in the queue as files."""
        request = self.decoded_into(request)
        check_mask(request)
        files: dict[str, Any] = {name: replace(each, pixels=None, alpha=None) for name, each in request.images.items()}
        return replace(request, **files)


def _has_hole(photo: InputImage) -> bool:
    return photo.alpha is not None and bool(np.mean(np.asarray(photo.alpha) < 128) > MIN_HOLE_SHARE)


class Arriving(dict[object, int]):
    """Counts the bytes received of each unfinished body, so that a stalled upload takes up only what it has sent."""

    @contextlib.asynccontextmanager
    async def body(self, request: HttpRequest, max_bytes: int) -> AsyncIterator[AsyncGenerator[bytes, None]]:
        key = object()

        async def chunks() -> AsyncGenerator[bytes, None]:
            too_large = ApiError(f"the body is larger than {max_bytes >> 20} MiB", status=413)
            if int(request.headers.get("content-length", 0)) > max_bytes:
                raise too_large
            async for chunk in request.stream():
                self[key] = self.get(key, 0) + len(chunk)
                if self[key] > max_bytes:
                    raise too_large
                if sum(self.values()) > MAX_ARRIVING_BYTES:
                    raise ApiError("too many uploads are under way; try again", status=429)
                yield chunk

        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                yield chunks()
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {UPLOAD_SECONDS} s", status=408) from None
        finally:
            self.pop(key, None)


async def receive_json(request: HttpRequest, arriving: Arriving, max_bytes: int = MAX_JSON_BYTES) -> Upload:
    async with arriving.body(request, max_bytes) as chunks:
        body = b"".join([chunk async for chunk in chunks])
    return Upload(parse_json(body))


def parse_json(body: bytes | str) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not JSON ({error})") from None


async def receive_form(
    request: HttpRequest,
    arriving: Arriving,
    max_bytes: int = MAX_FORM_BYTES,
    file_fields: Mapping[str, str] = FILE_FIELDS,
) -> Upload:
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise ApiError("an edit is sent as multipart/form-data, with the picture as a file in `image`")
    try:
        async with arriving.body(request, max_bytes) as chunks:
            form = await MultiPartParser(request.headers, chunks, max_files=18, max_fields=128).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(f"the form cannot be read ({error})") from None
    try:
        # A chat client sends all its recent pictures, and the last is the one to edit.
        last = {file_fields[name]: value for name, value in form.multi_items() if name in file_fields}
        files = {name: await file.read() for name, file in last.items() if isinstance(file, UploadFile)}
        if len(files) < len(last):
            raise ApiError("a picture must be an uploaded file", "image")
        return Upload(_nested([item for item in form.multi_items() if item[0] not in file_fields]), files)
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
