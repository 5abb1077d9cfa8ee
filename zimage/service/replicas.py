"""A `Worker` on each GPU of a Ray cluster. Ray Serve routes the jobs, and replaces a replica that dies."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from zimage.errors import ZImageError
from zimage.request.model import ModelSpec
from zimage.service.cluster import JOBS_PER_WORKER, RayOptions, connect
from zimage.service.jobs import EncodedPicture, Job, ModelFacts, Progress, Unavailable
from zimage.service.opening import open_engine
from zimage.service.worker import Worker

REPLICA_DIED = "the replica that had this request has died; try again"


class _Replica:
    def __init__(self, spec: dict[str, Any]) -> None:
        self.worker = Worker(functools.partial(open_engine, ModelSpec.from_json(spec)))
        self.worker.loading.result()

    def facts(self) -> ModelFacts:
        return self.worker.loading.result()

    async def check(self, job: Job) -> tuple[str, ...] | ZImageError:
        try:
            return await self.worker.check(job)
        except ZImageError as error:
            return error

    async def __call__(self, job: Job) -> AsyncGenerator[EncodedPicture | Progress | ZImageError, None]:
        try:
            async with contextlib.aclosing(self.worker.draw(job)) as pictures:
                async for picture in pictures:
                    yield picture
        except ZImageError as error:
            yield error  # If it were raised, it would arrive wrapped, and be logged.


class Replicas:
    def __init__(self, options: RayOptions, spec: ModelSpec) -> None:
        resources = connect(options, spec.device)
        import ray.serve

        self.ray = ray
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        self.name = f"zimage-{ray.get_runtime_context().get_job_id()}"
        self.loading: Future[ModelFacts] = ThreadPoolExecutor(1).submit(self._deploy, spec, options.workers, resources)

    def _deploy(self, spec: ModelSpec, count: int, resources: dict[str, Any]) -> ModelFacts:
        serve: Any = self.ray.serve
        quiet = {"enable_access_log": False, "log_level": "ERROR"}
        serve.start(proxy_location="Disabled", logging_config=quiet)
        deployment = serve.deployment(
            _Replica,
            num_replicas=count,
            ray_actor_options=resources,
            max_ongoing_requests=JOBS_PER_WORKER,
            max_constructor_retry_count=1,
            logging_config=quiet,
        )
        try:
            handle = serve.run(deployment.bind(spec.to_json()), name=self.name, route_prefix=None, logging_config=quiet)
        except RuntimeError as error:
            raise ZImageError(f"a replica could not load the model: {str(error).strip().splitlines()[-1]}") from None
        self.handle, self.streaming_handle = handle, handle.options(stream=True)
        return handle.facts.remote().result()

    async def check(self, job: Job) -> tuple[str, ...]:
        if not self.loading.done() or self.loading.exception():
            return ()
        try:
            result = await self.handle.check.remote(job)
        except self.ray.exceptions.RayActorError:
            raise Unavailable(REPLICA_DIED) from None
        if isinstance(result, ZImageError):
            raise result
        return result

    async def draw(self, job: Job) -> AsyncGenerator[EncodedPicture | Progress, None]:
        try:
            await asyncio.shield(asyncio.wrap_future(self.loading))
        except ZImageError:
            raise Unavailable("the model could not be loaded; see the server's log") from None
        response = self.streaming_handle.remote(job)
        try:
            async for picture in response:
                if isinstance(picture, ZImageError):
                    raise picture
                yield picture
        except self.ray.exceptions.RayActorError:
            raise Unavailable(REPLICA_DIED) from None
        finally:
            response.cancel()

    def close(self) -> None:
        self.ray.serve.delete(self.name)
        self.ray.shutdown()
