"""Listens on a port, and runs the routes until it is told to stop."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from zimage.errors import InputError
from zimage.serve.page_queue import PageQueue
from zimage.serve.request_log import RequestLog
from zimage.serve.state import ServerState

STOP_SECONDS = 20


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        raise InputError(
            f"cannot listen on {host} port {port}: {error.strerror}; try another --port or --host"
        ) from None


class Server(uvicorn.Server):
    """Once it is told to stop, it goes on with the work that it has accepted for up to `stop_seconds`."""

    def __init__(self, app: FastAPI, stop_seconds: int = STOP_SECONDS) -> None:
        config = uvicorn.Config(
            RequestLog(app), access_log=False, log_level="warning", ws="none", timeout_graceful_shutdown=stop_seconds
        )
        super().__init__(config)
        self.stop_seconds = stop_seconds
        self.queue: PageQueue | None = app.state.queue

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self.queue:
            return await super().shutdown(sockets)
        deadline = time.monotonic() + self.stop_seconds
        self.queue.changes.announce()  # The tabs that wait for news would hold their connections open.
        await super().shutdown(sockets)
        while self.queue.pending and not self.force_exit and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        await self.queue.close()


def run(app: FastAPI, state: ServerState, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serves until SIGTERM or Ctrl-C. A failure to load is raised."""
    server, loading = Server(app), state.backend.loading

    def stop(*_: object) -> None:
        server.should_exit = True

    loading.add_done_callback(lambda _: stop() if loading.exception() else on_ready())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)  # uvicorn raises the signal again when it has finished.
    try:
        server.run([listener])
    finally:
        state.backend.close()
    if loading.done():
        loading.result()
