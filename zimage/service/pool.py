"""Draws a batch on Ray, with one warm worker a GPU. One that dies is restarted, and its pictures drawn again."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import ray
from ray.util import ActorPool

from zimage.errors import ZImageError
from zimage.pictures import saving
from zimage.pictures.reading import Photos
from zimage.request.request import Request

if TYPE_CHECKING:
    from zimage.pipeline.pipeline import ZImagePipeline

# One picture is drawn while the last is encoded.
PICTURES_A_WORKER = 2
ATTEMPTS = 4


class Worker:
    def __init__(
        self, open_pipeline: Callable[[], "ZImagePipeline"], photos: Photos, suffix: str, metadata: bool
    ) -> None:
        self.open_pipeline, self.photos, self.suffix, self.metadata = open_pipeline, photos, suffix, metadata
        self.pipe: ZImagePipeline | None = None
        self.drawing = threading.Lock()

    def draw(self, index: int, request: Request) -> tuple[int, bytes]:
        with self.drawing:
            self.pipe = self.pipe or self.open_pipeline()
            picture = self.pipe.draw(request, lambda: None, self.photos)
        return index, saving.encode(picture, self.suffix, self.metadata)


def draw_all(
    requests: Sequence[Request], count: int, options: dict[str, Any], *setup: Any
) -> Iterator[tuple[int, bytes]]:
    """Each request's index and file, once, as they are finished. `setup` is a `Worker`'s arguments."""
    limits = {"max_restarts": -1, "max_task_retries": ATTEMPTS - 1, "max_concurrency": PICTURES_A_WORKER}
    kind: Any = ray.remote(Worker)
    pool = ActorPool([kind.options(**options, **limits).remote(*setup) for _ in range(count)] * PICTURES_A_WORKER)
    try:
        yield from pool.map_unordered(lambda worker, job: worker.draw.remote(*job), list(enumerate(requests)))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayActorError as error:
        raise ZImageError(f"a worker keeps dying ({str(error).splitlines()[0]}); run again to go on") from None
    finally:
        ray.shutdown()
