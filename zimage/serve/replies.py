"""Answers in OpenAI's shapes."""

import base64
import json
import secrets
import time
from typing import Any

from starlette.responses import JSONResponse, Response

from zimage.serve.jobs import Job, Picture, Refused

KEPT_BYTES, KEPT_SECONDS = 256 << 20, 3600
PATCH_PIXELS = 16 * 16


def refusal(refused: Refused) -> Response:
    # The official client would try a picture that does not fit twice more.
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 507: {"x-should-retry": "false"}}
    return Response(json.dumps(refused.body), refused.status, headers.get(refused.status), JSONResponse.media_type)


class Shelf:
    """Pictures that were asked for by URL, for an hour or until newer ones need the room."""

    def __init__(self) -> None:
        self.kept: dict[str, tuple[float, bytes]] = {}
        self.bytes = 0

    def put(self, data: bytes, output_format: str) -> str:
        name = f"{secrets.token_urlsafe(24)}.{output_format}"
        while self.kept and self.bytes + len(data) > KEPT_BYTES:
            self.bytes -= len(self.kept.pop(next(iter(self.kept)))[1])
        self.kept[name], self.bytes = (time.monotonic(), data), self.bytes + len(data)
        return name

    def get(self, name: str) -> bytes:
        if name not in self.kept or time.monotonic() > self.kept[name][0] + KEPT_SECONDS:
            raise Refused("there is no such picture, or it is no longer kept", status=404)
        return self.kept[name][1]


def item(picture: Picture, url: str | None = None) -> dict[str, Any]:
    content = {"url": url} if url else {"b64_json": base64.b64encode(picture.data).decode()}
    if picture.record is None:
        return content
    return content | {"seed": picture.record["seed"], "seconds": round(picture.seconds, 3), "zimage": picture.record}


def described(job: Job, picture: Picture) -> dict[str, Any]:
    return {"size": "{}x{}".format(*picture.size), "output_format": job.output_format, "background": "opaque"}


def event(job: Job, picture: Picture) -> bytes:
    data = item(picture) | described(job, picture) | {"created_at": int(time.time()), "quality": "auto"}
    if picture.record is None:
        data["partial_image_index"] = picture.partial_index
    else:
        drawn = picture.record["width"] * picture.record["height"] // PATCH_PIXELS
        usage = {"input_tokens": picture.tokens, "output_tokens": drawn, "total_tokens": picture.tokens + drawn}
        data["usage"] = usage | {"input_tokens_details": {"text_tokens": picture.tokens, "image_tokens": 0}}
    name = f"image_{'edit' if job.image else 'generation'}.{'completed' if picture.record else 'partial_image'}"
    return server_sent(name, data)


def server_sent(name: str, data: dict[str, Any]) -> bytes:
    return f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n".encode()
