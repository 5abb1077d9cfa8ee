"""Who may use the server.

With an API key, every request needs it. Without one, the APIs are open to this machine's programs, and the gallery
needs its token. Web pages of other origins are refused either way.
"""

import base64
import contextlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from zimage.serve.errors import ApiError

# These need no key: the page must load before it can ask for one, and a picture's URL is itself unguessable.
OPEN_PATHS = re.compile(r"/|/page/[\w.]+|/health|/v1/pictures/[\w.-]+")
# The token is not a cookie, because a browser sends cookies to every port of localhost, and so to other users' servers.
TOKEN_HEADER = "X-Gallery-Token"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    api_key: str | None
    gallery_token: str | None
    allowed_origins: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        if refusal:
            await refusal.respond()(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        is_gallery = path.startswith("/gallery")
        # This stops DNS rebinding, where a web page reaches the server by pointing its own name at 127.0.0.1.
        if not self.api_key and not is_loopback(re.sub(r":\d+$", "", host)):
            return ApiError(
                "this server answers only as localhost; start it with --api-key for other names", status=403
            )
        other_origins = () if is_gallery else self.allowed_origins
        if origin is not None and origin not in (f"http://{host}", f"https://{host}", *other_origins):
            return ApiError(
                "pages of other origins may not use this server, unless --allow-origin names them", status=403
            )
        if self.api_key:
            if not OPEN_PATHS.fullmatch(path) and not _matches(_key_in(headers.get("authorization", "")), self.api_key):
                return ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        elif is_gallery and not _matches(headers.get(TOKEN_HEADER, "").encode("latin-1"), self.gallery_token):
            return ApiError(
                "this gallery is private; open the link that zimage serve printed when it started",
                status=401,
                code="invalid_gallery_token",
            )
        return None


def _matches(given: bytes, secret: str | None) -> bool:
    if not secret:
        return False
    return hmac.compare_digest(given, secret.encode())


def _key_in(authorization: str) -> bytes:
    """The key is a bearer token or, as AUTOMATIC1111's clients send it, a password with any user name."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode("latin-1") if scheme.lower() == "bearer" else b""
