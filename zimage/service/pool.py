"""Draws a batch on Ray, with a `Worker` on each GPU. One that dies is restarted, and its pictures are drawn again."""

import asyncio
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from zimage.errors import ZImageError
from zimage.pictures.encoding import Encoding
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.service.cluster import JOBS_PER_WORKER, RayOptions, connect
from zimage.service.jobs import EncodedPicture, Job
from zimage.service.opening import open_engine
from zimage.service.worker import Worker

ATTEMPTS = 4


class BatchActor:
    def __init__(self, spec: dict[str, Any], encoding: Encoding) -> None:
        self.worker = Worker(functools.partial(open_engine, ModelSpec.from_json(spec)))
        self.encoding = encoding

    async def draw(self, index: int, request: dict[str, Any]) -> tuple[int, bytes]:
        await asyncio.wrap_future(self.worker.loading)  # Its error is the one to show.
        job = Job(request=Request.from_json(request), encoding=self.encoding)
        [picture] = [each async for each in self.worker.draw(job) if isinstance(each, EncodedPicture)]
        return index, picture.data


def draw_on_ray(
    options: RayOptions, spec: ModelSpec, requests: Sequence[Request], encoding: Encoding
) -> Iterator[tuple[int, bytes]]:
    """Yields each request's index and file, once, as they are finished."""
    resources = connect(options, spec.device)
    import ray
    from ray.util import ActorPool

    limits = {"max_restarts": -1, "max_task_retries": ATTEMPTS - 1, "max_concurrency": JOBS_PER_WORKER}
    actor: Any = ray.remote(BatchActor)
    actors = [actor.options(**resources, **limits).remote(spec.to_json(), encoding) for _ in range(options.workers)]
    try:
        yield from ActorPool(actors * JOBS_PER_WORKER).map_unordered(
            lambda worker, index: worker.draw.remote(index, requests[index].to_json()), range(len(requests))
        )
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayActorError as error:
        raise ZImageError(f"a worker keeps dying ({str(error).splitlines()[0]}); run again to resume") from None
    finally:
        ray.shutdown()
