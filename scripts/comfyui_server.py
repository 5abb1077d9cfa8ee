"""Runs a real ComfyUI with our node, for the tests and the benchmarks.

COMFYUI_FOLDER names its checkout, and COMFYUI_PYTHON its interpreter if that is another.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from zimage.hosts.comfyui import installing

ROOT = Path(__file__).parent.parent
PATIENCE_SECONDS = 120
# Each question takes a little time from the thread that samples.
POLL_SECONDS = 0.05
Link = list[str | int]


class Workflow(dict[str, Any]):
    """It is in the format of ComfyUI's API."""

    def add(self, kind: str, **inputs: object) -> Link:
        """Returns the new node's first output."""
        node = str(len(self))
        self[node] = {"class_type": kind, "inputs": inputs}
        return [node, 0]


@dataclass
class Server:
    base: Path
    http: httpx.Client
    process: subprocess.Popen[bytes]
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def wait_for(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"ComfyUI has ended or is stuck. It printed:\n{self.log}")
            time.sleep(POLL_SECONDS)
        return result

    def queue(self, workflow: Workflow) -> str:
        reply = self.http.post("/prompt", json={"prompt": workflow})
        if not reply.is_success:
            raise RuntimeError(f"ComfyUI refused the workflow: {reply.text}")
        return reply.json()["prompt_id"]

    def history(self, prompt: str) -> dict[str, Any]:
        """Waits for a queued workflow to end."""
        return self.wait_for(lambda: self.http.get(f"/history/{prompt}").json().get(prompt))

    def run(self, workflow: Workflow) -> dict[str, Any]:
        history = self.history(self.queue(workflow))
        if history["status"]["status_str"] != "success":
            raise RuntimeError(f"The workflow failed. ComfyUI printed:\n{self.log}")
        return history


@contextlib.contextmanager
def serving(base: Path, *flags: str) -> Iterator[Server]:
    """`base` has ComfyUI's folders of models, inputs and outputs. Its defaults hold wherever `flags` is silent."""
    (base / "custom_nodes").mkdir(exist_ok=True)
    installing.install(base)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ.get("COMFYUI_PYTHON", sys.executable), "-B", Path(os.environ["COMFYUI_FOLDER"], "main.py")]
    command += ["--base-directory", base, "--port", str(port), "--database-url", "sqlite:///:memory:"]
    command += ["--disable-api-nodes", *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    log_file = base / f"{port}.log"
    with (
        log_file.open("w") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=PATIENCE_SECONDS) as http,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=base) as process,
    ):
        try:
            server = Server(base, http, process, log_file)
            server.wait_for(lambda: "To see the GUI" in server.log)
            yield server
        finally:
            process.kill()
