"""One line in the log for each request, under an id that its reply carries. No prompt and no key is ever in it."""

import contextvars
import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from zimage.notices import printable

ID_HEADER = "X-Request-Id"
CLIENT_LEFT = 499
# Programs ask these again and again, and the page asks for each thumbnail.
ROUTINE_PATHS = re.compile(r"/|/page/.*|/gallery/.*|/health|/metrics|/sdapi/v1/progress")
# Messages quote what a user typed, and that may be part of a prompt.
QUOTED = re.compile(r"""(?<!\w)['"].*['"]""", re.DOTALL)
log = logging.getLogger("zimage")


@dataclass
class LogLine:
    """The code that answers a request fills this in."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    started: float = field(default_factory=time.perf_counter)
    status: int = 0
    cause: str = ""
    pictures: int = 0
    waiting_seconds: float = 0
    drawing_seconds: float = 0

    def write(self, what: str, is_routine: bool = False) -> None:
        text = f"id={self.id} {what} status={self.status} total={time.perf_counter() - self.started:.3f}s"
        if self.pictures:
            text += f" waiting={self.waiting_seconds:.3f}s drawing={self.drawing_seconds:.3f}s pictures={self.pictures}"
        if self.cause:
            cause = printable(QUOTED.sub("'...'", self.cause)).replace("\n", " ")
            text += f" cause: {cause}"
        log.log(self._level(is_routine), "%s", text)

    def _level(self, is_routine: bool) -> int:
        if self.cause:
            return logging.ERROR if self.status >= 500 else logging.WARNING
        return logging.DEBUG if is_routine else logging.INFO


current = contextvars.ContextVar[LogLine]("the log's line for the request that is being answered")


@dataclass(frozen=True)
class RequestLog:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        line = LogLine()
        current.set(line)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                line.status = message["status"]
                MutableHeaders(scope=message).append(ID_HEADER, line.id)
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception as error:
            line.status, line.cause = 500, type(error).__name__
            raise
        finally:
            # The path itself may hold a secret, such as a picture's URL, so only its route's pattern is logged.
            route = getattr(scope.get("route"), "path", None) or scope.get("root_path") or "-"
            is_routine = scope["method"] == "GET" and bool(ROUTINE_PATHS.fullmatch(scope["path"]))
            line.write(f"{scope['method']} {route}", is_routine)


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(level.upper())
