"""Answers that carry pictures: a plain file for the page, and OpenAI's shapes for its API."""

import base64
import json
import time
from typing import Any

from starlette.responses import Response

from zimage.request.dialects import Dialect
from zimage.service.jobs import EncodedPicture, Job

PIXELS_PER_TOKEN = 16 * 16
# No other site may embed a picture, and no browser or proxy may keep a copy of it.
PRIVATE = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def private_picture(data: bytes, container: str) -> Response:
    return Response(data, headers=PRIVATE, media_type=f"image/{container}")


def item(picture: EncodedPicture, url: str | None = None) -> dict[str, Any]:
    content = {"url": url} if url else {"b64_json": base64.b64encode(picture.data).decode()}
    if picture.record is None:
        return content
    details = {"seed": picture.record["seed"], "seconds": round(picture.seconds, 3), "zimage": picture.record}
    if picture.notices:
        details["notices"] = [Dialect.API.respell(notice) for notice in picture.notices]
    return content | details


def described(job: Job, picture: EncodedPicture) -> dict[str, Any]:
    width, height = picture.size
    return {"size": f"{width}x{height}", "output_format": job.encoding.container.lower(), "background": "opaque"}


def event(job: Job, picture: EncodedPicture) -> bytes:
    data = item(picture) | described(job, picture) | {"created_at": int(time.time()), "quality": "auto"}
    if picture.record is None:
        data["partial_image_index"] = picture.preview_index
    else:
        read = picture.prompt_tokens
        drawn = picture.record["width"] * picture.record["height"] // PIXELS_PER_TOKEN
        data["usage"] = {
            "input_tokens": read,
            "output_tokens": drawn,
            "total_tokens": read + drawn,
            "input_tokens_details": {"text_tokens": read, "image_tokens": 0},
        }
    action = "image_edit" if job.request.init_image else "image_generation"
    return server_sent(f"{action}.{'completed' if picture.record else 'partial_image'}", data)


def server_sent(name: str, data: dict[str, Any]) -> bytes:
    return f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n".encode()
