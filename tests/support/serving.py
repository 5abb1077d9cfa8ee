"""A real server, in a process of its own or in this one."""

import base64
import contextlib
import functools
import io
import json
import os
import re
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import httpx
import openai
from PIL import Image
from tiny import ROOT, placed

from zimage import ZImagePipeline
from zimage.serve import app
from zimage.serve.gallery import Gallery
from zimage.serve.lora_folder import LoraFolder
from zimage.serve.server import Server, listen
from zimage.serve.state import ServerState
from zimage.service.worker import Worker

TOKEN = "0123456789abcdef"


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def clients(url, key=None, **more):
    http = httpx.Client(base_url=url, timeout=120, trust_env=False)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "any", max_retries=0)
    return SimpleNamespace(url=url, http=http, client=client, images=client.images, **more)


@contextlib.contextmanager
def in_process(
    open_pipeline,
    capacity=64,
    lora_dir=None,
    api_key=None,
    gallery=None,
    origins=(),
    port=0,
    metadata=True,
    stop_seconds=1,
):
    worker = Worker(lambda: open_pipeline().engine)
    state = ServerState(
        backend=worker, loras=LoraFolder((lora_dir,) if lora_dir else ()), capacity=capacity, metadata=metadata
    )
    listener = listen("127.0.0.1", port)
    routes = app.make_app(state, "demo", api_key, gallery and Gallery(gallery), origins, TOKEN)
    server = Server(routes, stop_seconds)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        yield clients(
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            api_key,
            state=state,
            queue=routes.state.queue,
            uvicorn=server,
        )
    finally:
        server.should_exit = True
        thread.join(30)


@contextlib.contextmanager
def command(log, *flags):
    with log.open("w") as file:
        arguments = [sys.executable, "-m", "zimage", "serve", "--port", "0", "--device", "cpu", *map(str, flags)]
        process = subprocess.Popen(arguments, cwd=ROOT, stdout=file, stderr=file, env=os.environ)
    try:
        until(lambda: "http://" in log.read_text() or process.poll() is not None)
        yield clients(re.search(r"http://[\d.:]+", log.read_text())[0], process=process)
    finally:
        process.terminate()
        process.wait(60)


def page_form(files=(), **settings):
    """The arguments of a POST such as the page sends."""
    return {"files": {"settings": (None, json.dumps(settings)), **dict(files)}, "headers": {"X-Gallery-Token": TOKEN}}


def data_of(item):
    return base64.b64decode(item.b64_json)


def picture_of(item):
    return Image.open(io.BytesIO(data_of(item)))


def png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def demo():
    return placed(ZImagePipeline.from_pretrained("demo"), "cpu")


# Servers that run one after another can share a loaded model.
shared_demo = functools.cache(demo)
