"""A server in this process, and requests to it from another, whose work then takes no time from the server's."""

import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TOKEN = "benchmark"


@contextlib.contextmanager
def serving(engine) -> Iterator[tuple[int, Path]]:
    """Gives the server's port and its gallery."""
    from zimage.serve.app import make_app
    from zimage.serve.gallery import Gallery
    from zimage.serve.server import Server, listen
    from zimage.serve.state import ServerState
    from zimage.service.worker import Worker

    state, listener = ServerState(backend=Worker(lambda: engine)), listen("127.0.0.1", 0)
    state.backend.loading.result()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(make_app(state, "random", None, Gallery(Path(folder)), gallery_token=TOKEN))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield listener.getsockname()[1], Path(folder)
        finally:
            server.should_exit = True
            thread.join()


def run_client(script: str, *arguments: object) -> Any:
    """Returns the JSON that the script prints."""
    return json.loads(subprocess.check_output([sys.executable, script, *map(str, arguments)]))


def send(port: int, path: str, settings: dict | None = None) -> http.client.HTTPConnection:
    """Sends settings as the page does, or as JSON to the APIs. With none it is a GET."""
    body, kind = settings and json.dumps(settings), "application/json"
    if body and path.startswith("/gallery"):
        body = f'--end\r\nContent-Disposition: form-data; name="settings"\r\n\r\n{body}\r\n--end--\r\n'
        kind = "multipart/form-data; boundary=end"
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST" if body else "GET", path, body, {"Content-Type": kind, "X-Gallery-Token": TOKEN})
    return connection


def ask(port: int, path: str, settings: dict | None = None) -> bytes:
    with contextlib.closing(send(port, path, settings)) as connection:
        response = connection.getresponse()
        body = response.read()
    assert response.status < 300, body
    return body
