"""The page's queue. Once a prompt is accepted it is the server's, and each of its pictures is drawn once."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from zimage.pictures.encoding import Encoding
from zimage.request.dialects import Dialect
from zimage.request.request import Request
from zimage.serve import request_log
from zimage.serve.bodies import JOB_LIMITS
from zimage.serve.changes import Changes, PictureChange
from zimage.serve.drawing import drawn
from zimage.serve.errors import ApiError
from zimage.serve.gallery import QUEUE, Gallery
from zimage.serve.queue_files import QueueFiles
from zimage.serve.state import ServerState
from zimage.service.cluster import JOBS_PER_WORKER
from zimage.service.jobs import EncodedPicture, Job, Progress

# Each preview holds the GPU up for a moment, so a picture that comes quickly gets none.
PREVIEWS: dict[str, Any] = {"previews": 3, "enlarge_previews": False, "preview_gap": 0.5}
SHOWN_CHARACTERS = 200
State = Literal["storing", "waiting", "sent", "paused", "failed"]


@dataclass(eq=False)
class QueuedPrompt:
    name: str
    """The time, so that names sort by it, and the id of the request that brought it."""
    request: Request
    count: int
    drawn: int = 0
    state: State = "paused"
    is_on_disk: bool = True
    has_told_notices: bool = False
    error: str = ""
    progress: Progress | None = None
    preview: bytes | None = None
    previews_made: int = 0
    task: asyncio.Task[None] | None = None
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """It is held while the prompt's files change."""

    def described(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "prompt": (self.request.prompt or "")[:SHOWN_CHARACTERS],
            "count": self.count,
            "drawn": self.drawn,
            "state": self.state,
            "error": self.error,
            "progress": self.progress and self.progress._asdict(),
            "preview": self.previews_made if self.preview else None,
        }


class PageQueue:
    """It sends the backend only enough to keep each GPU busy, so the APIs and Live never wait behind all of it."""

    def __init__(self, state: ServerState, gallery: Gallery) -> None:
        self.state, self.gallery, self.changes = state, gallery, Changes()
        self.files = QueueFiles(gallery.folder / QUEUE)
        self.prompts = {each.name: QueuedPrompt(*each) for each in self.files.unfinished()}

    def in_state(self, *states: State) -> list[QueuedPrompt]:
        return [prompt for prompt in list(self.prompts.values()) if prompt.state in states]

    @property
    def pending(self) -> int:
        """The number of prompts that are neither paused nor failed."""
        return len(self.in_state("storing", "waiting", "sent"))

    def get(self, name: str) -> QueuedPrompt:
        if name not in self.prompts:
            raise ApiError("that prompt is no longer in the queue", status=404)
        return self.prompts[name]

    def require_room(self) -> None:
        if len(self.prompts) >= self.state.capacity:
            full = f"the queue is full, with {self.state.capacity} prompts"
            raise ApiError(f"{full}; wait for one to finish, or remove one", status=429)

    async def add(self, request: Request, count: int, has_told_notices: bool) -> None:
        self.require_room()
        name = f"{time.time_ns():019}-{request_log.current.get().id}"
        prompt = QueuedPrompt(
            name, request, count, state="storing", is_on_disk=self.state.metadata, has_told_notices=has_told_notices
        )
        self.prompts[name] = prompt
        try:
            if prompt.is_on_disk:
                async with prompt.writing:
                    await asyncio.to_thread(self.files.add, name, request, count)
        except Exception:
            await self.remove(prompt)
            raise
        self.start([prompt])

    def start(self, prompts: list[QueuedPrompt]) -> None:
        for prompt in prompts:
            prompt.state, prompt.error = "waiting", ""
        self._advance()

    async def remove(self, prompt: QueuedPrompt) -> None:
        """Cancels what is not yet drawn."""
        self.prompts.pop(prompt.name, None)
        if prompt.task:
            prompt.task.cancel()
        self._advance()
        if prompt.is_on_disk:
            async with prompt.writing:
                await asyncio.to_thread(self.files.remove, prompt.name)

    async def close(self) -> None:
        """What is unfinished stays on disk for the next start."""
        for prompt in list(self.prompts.values()):
            prompt.state = "paused"
            if prompt.task:
                prompt.task.cancel()
        for prompt in list(self.prompts.values()):
            async with prompt.writing:
                pass  # A picture that was being saved is now in the gallery.
        self.files.close()

    def _advance(self) -> None:
        room = JOBS_PER_WORKER * self.state.gpus - len(self.in_state("sent"))
        for prompt in self.in_state("waiting")[:room]:
            prompt.state, prompt.task = "sent", asyncio.create_task(self._run(prompt))
        self.changes.announce()

    async def _run(self, prompt: QueuedPrompt) -> None:
        line = request_log.LogLine(prompt.name.partition("-")[2], status=request_log.CLIENT_LEFT)
        request_log.current.set(line)
        try:
            await self._draw(prompt)
            line.status, prompt.task = 200, None
            await self.remove(prompt)
        except Exception as error:
            failure = self.state.explain(error, Dialect.PAGE)
            failure.add_to_log()
            prompt.state, prompt.error, prompt.progress, prompt.preview = "failed", failure.message, None, None
            self._advance()
        finally:
            self.state.metrics.requests.labels(line.status).inc()
            line.write("queued prompt")

    async def _draw(self, prompt: QueuedPrompt) -> None:
        job = Job(
            request=prompt.request.nth(prompt.drawn),
            count=prompt.count - prompt.drawn,
            encoding=Encoding(".png", self.state.metadata),
            progress=True,
            limits=JOB_LIMITS,
            **PREVIEWS,
        )
        async with drawn(self.state, job) as arrivals:
            async for arrival in arrivals:
                if isinstance(arrival, Progress):
                    prompt.progress = arrival
                elif arrival.record is None:
                    prompt.preview = arrival.data
                    prompt.previews_made += 1
                else:
                    # A thread cannot be cancelled, so a picture that is being saved is announced even after Stop.
                    await asyncio.shield(self._save(prompt, arrival))
                self.changes.announce()

    async def _save(self, prompt: QueuedPrompt, picture: EncodedPicture) -> None:
        async with prompt.writing:
            name = await asyncio.to_thread(self._write, prompt, picture)
        prompt.drawn += 1
        prompt.progress = prompt.preview = None
        notices = () if prompt.has_told_notices else picture.notices
        prompt.has_told_notices = True
        self.changes.announce(PictureChange(name, is_from_queue=True, notices=notices))

    def _write(self, prompt: QueuedPrompt, picture: EncodedPicture) -> str:
        assert picture.record
        file = self.files.fill(prompt.name, prompt.drawn, picture.data) if prompt.is_on_disk else picture.data
        sources = prompt.request.images.values() if self.state.metadata else ()
        name = self.gallery.add(file, picture.record["seed"], sources)
        self.gallery.remember(name, (picture.size, picture.record))
        return name
