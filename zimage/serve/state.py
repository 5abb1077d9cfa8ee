"""What all of a server's requests share."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from zimage.request.dialects import Dialect
from zimage.serve.errors import ApiError
from zimage.serve.lora_folder import LoraFolder
from zimage.serve.uploads import Arriving
from zimage.service.jobs import Backend, ModelFacts, Progress, Unavailable

Result = TypeVar("Result")
KEPT_BYTES = 256 << 20
KEPT_SECONDS = 3600
UPLOADS_DECODED_AT_ONCE = 2


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        self.requests = Counter("zimage_requests", "Requests for pictures, by status.", ["status"], registry=own)
        self.pictures = Counter("zimage_pictures", "Pictures drawn.", registry=own)
        self.ready = Gauge("zimage_ready", "Whether the model is loaded.", registry=own)
        self.queued = Gauge("zimage_queued_requests", "Requests that wait or are being drawn.", registry=own)
        buckets = [0.125 * 2**power for power in range(12)]
        self.drawing = Histogram(
            "zimage_picture_seconds", "A picture's time on its GPU.", registry=own, buckets=buckets
        )
        self.answering = Histogram("zimage_request_seconds", "From request to answer.", registry=own, buckets=buckets)


class PictureStore:
    """Pictures that were asked for by URL, for an hour or until newer ones need the room."""

    def __init__(self) -> None:
        self.kept: dict[str, tuple[float, bytes]] = {}
        self.bytes = 0

    def put(self, data: bytes, output_format: str) -> str:
        name = f"{secrets.token_urlsafe(24)}.{output_format}"
        while self.kept and self.bytes + len(data) > KEPT_BYTES:
            _, oldest = self.kept.pop(next(iter(self.kept)))
            self.bytes -= len(oldest)
        self.kept[name] = time.monotonic(), data
        self.bytes += len(data)
        return name

    def get(self, name: str) -> bytes:
        if name not in self.kept or time.monotonic() > self.kept[name][0] + KEPT_SECONDS:
            raise ApiError("there is no such picture, or it is no longer kept", status=404)
        return self.kept[name][1]


@dataclass(eq=False)
class Running:
    """A request of AUTOMATIC1111's API, whose clients ask for progress and interrupt by other requests."""

    task: asyncio.Task[None]
    count: int
    progress: Progress | None = None


@dataclass(kw_only=True)
class ServerState:
    backend: Backend
    loras: LoraFolder = field(default_factory=LoraFolder)
    gpus: int = 1
    capacity: int = 64
    metadata: bool = True
    queued: int = 0
    running: list[Running] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)
    store: PictureStore = field(default_factory=PictureStore)
    arriving: Arriving = field(default_factory=Arriving)
    _decoding: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(UPLOADS_DECODED_AT_ONCE))

    async def facts(self) -> ModelFacts:
        try:
            return await asyncio.shield(asyncio.wrap_future(self.backend.loading))
        except Exception:
            raise Unavailable("the model could not be loaded; see the server's log") from None

    async def decode(self, work: Callable[[], Result]) -> Result:
        """Runs work that decodes an upload, in a thread. Each takes much memory, so only a few run at once."""
        async with self._decoding:
            return await asyncio.to_thread(work)

    def health(self) -> dict[str, Any]:
        loading = self.backend.loading
        if not loading.done():
            return {"status": "loading"}
        return {"status": "failed"} if loading.exception() else {"status": "ready"} | loading.result()._asdict()

    def explain(self, error: Exception, dialect: Dialect) -> ApiError:
        """Returns an error as a client may see it."""
        failure = ApiError.of(error, dialect)
        failure.message = self.loras.hide_path(failure.message)
        return failure

    def require_room(self) -> None:
        if self.queued >= self.capacity:
            raise ApiError(f"the queue is full, with {self.capacity} requests; try again", status=429)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place in the queue, which a request takes once its body has arrived."""
        self.require_room()
        self.queued += 1
        try:
            yield
        finally:
            self.queued -= 1
