"""A `Studio` on each GPU of a Ray cluster. Ray Serve routes the requests, and replaces a replica that dies."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray import serve

from zimage.errors import ZImageError
from zimage.serve.jobs import Job, Picture, Refused
from zimage.service.worker import Studio

# One is drawn while the other is encoded and sent. The rest wait here, for whichever replica is free first.
REQUESTS_A_REPLICA = 2


class _Replica:
    def __init__(self, make_studio: Callable[[], Studio]) -> None:
        self.studio = make_studio()
        self.studio.loading.result()

    def default_size(self) -> int:
        return self.studio.loading.result()

    async def __call__(self, job: Job) -> AsyncGenerator[Picture | Refused, None]:
        try:
            async with contextlib.aclosing(self.studio.draw(job)) as pictures:
                async for picture in pictures:
                    yield picture
        except Refused as refused:
            yield refused  # Raised, it would arrive wrapped, and be logged.


class Replicas:
    def __init__(self, make_studio: Callable[[], Studio], count: int, actor_options: dict[str, Any]) -> None:
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        self.name = f"zimage-{ray.get_runtime_context().get_job_id()}"
        self.loading: Future[int] = ThreadPoolExecutor(1).submit(self._deploy, make_studio, count, actor_options)

    def _deploy(self, make_studio: Callable[[], Studio], count: int, actor_options: dict[str, Any]) -> int:
        quiet = {"enable_access_log": False, "log_level": "ERROR"}
        serve.start(proxy_location="Disabled", logging_config=quiet)  # type: ignore[arg-type]
        deployment: Any = serve.deployment(
            _Replica,
            num_replicas=count,
            ray_actor_options=actor_options,
            max_ongoing_requests=REQUESTS_A_REPLICA,
            max_constructor_retry_count=1,
            logging_config=quiet,
        )
        try:
            handle: Any = serve.run(
                deployment.bind(make_studio), name=self.name, route_prefix=None, logging_config=quiet
            )  # type: ignore[arg-type]
        except RuntimeError as error:
            raise ZImageError(f"a replica could not load the model: {str(error).strip().splitlines()[-1]}") from None
        self.handle = handle.options(stream=True)
        return handle.default_size.remote().result()

    async def draw(self, job: Job) -> AsyncGenerator[Picture, None]:
        try:
            await asyncio.shield(asyncio.wrap_future(self.loading))
        except ZImageError:
            raise Refused("the model could not be loaded; see the server's log", status=503) from None
        response = self.handle.remote(job)
        try:
            async for picture in response:
                if isinstance(picture, Refused):
                    raise picture
                yield picture
        except ray.exceptions.RayActorError:
            raise Refused("the replica that had this request has died; try again", status=503) from None
        finally:
            response.cancel()

    def close(self) -> None:
        serve.delete(self.name)
        ray.shutdown()
