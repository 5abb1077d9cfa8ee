"""Errors in OpenAI's shape."""

import json
import logging
from typing import Any

from starlette.responses import JSONResponse, Response

from zimage.errors import InputError, LoraError, NotEnoughMemoryError, NotFiniteError
from zimage.request.dialects import FIELDS, Dialect, first_mentioned
from zimage.serve import request_log
from zimage.service.jobs import Unavailable

STATUSES = {InputError: 400, LoraError: 400, NotFiniteError: 500, Unavailable: 503, NotEnoughMemoryError: 507}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Without the last, the official client would try a picture that does not fit twice more.
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 507: {"x-should-retry": "false"}}
log = logging.getLogger("zimage")


def page_label(field: str) -> str:
    """Returns what the page's form calls a field of the API."""
    if field in FIELDS:
        return Dialect.PAGE.respell(f"`{FIELDS[field].setting.name}`")
    return "count" if field == "n" else field


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    @staticmethod
    def of(error: Exception, dialect: Dialect = Dialect.API) -> "ApiError":
        """An error that is not meant for the client is logged, and the client is told only that there was one."""
        if isinstance(error, ApiError):
            if dialect == Dialect.PAGE and error.param and error.message.startswith(f"{error.param} "):
                error.message = page_label(error.param) + error.message.removeprefix(error.param)
            return error
        status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), None)
        if status is None:
            log.error("id=%s failed", request_log.current.get().id, exc_info=error)
            return ApiError("the server failed; see its log", status=500)
        setting = first_mentioned(str(error)) if status == 400 else None
        param = "loras" if isinstance(error, LoraError) else setting and Dialect.API.spelling(setting).name
        message = dialect.respell(str(error))
        return ApiError(message, param or None, status, "out_of_memory" if status == 507 else None)

    @property
    def body(self) -> dict[str, Any]:
        kind = ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def add_to_log(self) -> None:
        line = request_log.current.get()
        line.status, line.cause = self.status, self.message

    def respond(self) -> Response:
        self.add_to_log()
        return Response(json.dumps(self.body), self.status, HEADERS.get(self.status), JSONResponse.media_type)
