"""The routes."""

import mimetypes
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.staticfiles import StaticFiles

from zimage.errors import ZImageError
from zimage.request.dialects import Dialect
from zimage.serve import page_routes
from zimage.serve.bodies import request_schema
from zimage.serve.errors import ApiError
from zimage.serve.gallery import Gallery
from zimage.serve.guard import Guard
from zimage.serve.images import Edit, Generation
from zimage.serve.page_queue import PageQueue
from zimage.serve.request_log import CLIENT_LEFT, ID_HEADER
from zimage.serve.sdapi import routes as sdapi_routes
from zimage.serve.state import ServerState
from zimage.version import __version__

PAGE = Path(__file__).with_name("page")
POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"


def make_app(
    state: ServerState,
    model: str,
    api_key: str | None,
    gallery: Gallery | None = None,
    origins: Sequence[str] = (),
    gallery_token: str | None = None,
) -> FastAPI:
    """Without a gallery there are only the APIs. A gallery needs the API key or, if there is none, its token."""
    app = FastAPI(title="zimage", version=__version__, docs_url=None, redoc_url=None)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "zimage"}
    app.add_middleware(Guard, api_key=api_key, gallery_token=gallery_token, allowed_origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER],
        )
    app.include_router(sdapi_routes.router(state, model))
    app.state.queue = queue = PageQueue(state, gallery) if gallery else None
    if queue:
        app.include_router(page_routes.router(queue))
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may call it plain text, which browsers refuse.
    app.mount("/page", StaticFiles(directory=PAGE))

    state.metrics.ready.set_function(lambda: state.health()["status"] == "ready")
    state.metrics.queued.set_function(lambda: state.queued + (queue.pending if queue else 0))

    @app.exception_handler(ApiError)
    @app.exception_handler(ZImageError)
    async def explain(request: Request, error: Exception) -> Response:
        is_from_page = request.scope["path"].startswith("/gallery")
        return state.explain(error, Dialect.PAGE if is_from_page else Dialect.API).respond()

    @app.exception_handler(ClientDisconnect)
    async def give_up(*_: object) -> Response:
        return Response(status_code=CLIENT_LEFT)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        # Clients ask a route for its OPTIONS to learn whether the server is there.
        if request.method == "OPTIONS" and error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
            return Response(status_code=HTTPStatus.NO_CONTENT, headers=error.headers)
        return ApiError(error.detail, status=error.status_code).respond()

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": POLICY})

    @app.post("/v1/images/generations", openapi_extra=request_schema(form=False))
    async def generations() -> Response:
        return Generation(state)

    @app.post("/v1/images/edits", openapi_extra=request_schema(form=True))
    async def edits() -> Response:
        return Edit(state)

    @app.get("/v1/pictures/{name}")
    async def picture(name: str) -> Response:
        return Response(state.store.get(name), media_type=f"image/{name.rpartition('.')[2]}")

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != model:
            raise ApiError(f"the only model here is {model}", "model", 404, "model_not_found")
        return JSONResponse(card)

    @app.get("/v1/loras")
    async def loras() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name} for name in state.loras.files.listing()]})

    @app.get("/health")
    async def health() -> Response:
        health = state.health()
        return JSONResponse(health, 200 if health["status"] == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
