"""Who may ask: this machine's own pages and programs, or whoever has the key."""

import base64
import contextlib
import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from zimage.serve.errors import ApiError

# The page asks for the key itself, and a picture's address is a secret of its own.
OPEN_PATHS = re.compile(r"/|/page/[\w.]+|/health|/v1/pictures/[\w.-]+")


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str] = ()) -> None:
        self.app, self.api_key, self.origins = app, api_key, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._refused(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refused.response if refused else self.app)(scope, receive, send)

    def _refused(self, path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # Without a key, a foreign name for this address is how a web page would get round the browser's rules.
        if not self.api_key and not is_loopback(re.sub(r":\d+$", "", host)):
            return ApiError(
                "this server answers only as localhost; start it with --api-key for other names", status=403
            )
        guests = () if path.startswith("/gallery") else self.origins
        if origin is not None and origin not in (f"http://{host}", f"https://{host}", *guests):
            return ApiError(
                "pages of other origins may not use this server, unless --allow-origin names them", status=403
            )
        right = hmac.compare_digest(_key_in(headers.get("authorization", "")), (self.api_key or "").encode())
        if self.api_key and not right and not OPEN_PATHS.fullmatch(path):
            return ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        return None


def _key_in(authorization: str) -> bytes:
    """AUTOMATIC1111's clients send it as the password of any user."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode("latin-1") if scheme.lower() == "bearer" else b""
