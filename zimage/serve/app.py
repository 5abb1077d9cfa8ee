"""The routes, and running them."""

import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.staticfiles import StaticFiles

from zimage.errors import InputError
from zimage.serve import replies
from zimage.serve.exchange import Desk, Exchange
from zimage.serve.guard import Guard
from zimage.serve.jobs import Refused

PAGE = Path(__file__).with_name("page")
POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"


def make_app(desk: Desk, model: str, api_key: str | None) -> FastAPI:
    app, loading = FastAPI(openapi_url=None), desk.backend.loading
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "zimage"}
    app.add_middleware(Guard, api_key=api_key)
    app.mount("/page", StaticFiles(directory=PAGE))

    def is_ready() -> bool:
        return loading.done() and not loading.exception()

    desk.metrics.ready.set_function(is_ready)
    desk.metrics.queued.set_function(lambda: desk.queued)

    @app.exception_handler(Refused)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: Any) -> Response:
        return replies.refusal(error if isinstance(error, Refused) else Refused(error.detail, status=error.status_code))

    @app.get("/")
    async def page() -> Response:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": POLICY})

    @app.post("/v1/images/generations")
    async def generations() -> Response:
        return Exchange(desk, edit=False)

    @app.post("/v1/images/edits")
    async def edits() -> Response:
        return Exchange(desk, edit=True)

    @app.get("/v1/pictures/{name}")
    async def picture(name: str) -> Response:
        return Response(desk.shelf.get(name), media_type=f"image/{name.rpartition('.')[2]}")

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != model:
            raise Refused(f"the only model here is {model}", "model", 404, "model_not_found")
        return JSONResponse(card)

    @app.get("/v1/loras")
    async def loras() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name} for name in desk.loras.listing()]})

    @app.get("/health")
    async def health() -> Response:
        if is_ready():
            return JSONResponse({"status": "ready", "default_size": loading.result()})
        return JSONResponse({"status": "loading"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(desk.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        raise InputError(
            f"cannot listen on {host} port {port}: {error.strerror}; try another --port or --host"
        ) from None


def run(app: FastAPI, desk: Desk, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Until SIGTERM or Ctrl-C, after which what was accepted is finished; or until loading fails, which is raised."""
    server, loading = (
        uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning", ws="none")),
        desk.backend.loading,
    )

    def stop(*_: object) -> None:
        server.should_exit = True

    loading.add_done_callback(lambda _: stop() if loading.exception() else on_ready())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)  # uvicorn raises the signal again when it has finished.
    try:
        server.run([listener])
    finally:
        desk.backend.close()
    if loading.done():
        loading.result()
