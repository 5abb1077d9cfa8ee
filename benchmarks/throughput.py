"""Pictures a second for 16 clients of the server and for a batch, beside a bare loop. Run, it is those clients."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLIENTS, REQUESTS, BARE_PICTURES = 16, 24, 8


def _ask(url: str, index: int) -> float:
    body = json.dumps({"prompt": f"a lovely cat, number {index}"}).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body) as response:
        json.load(response)["data"][0]["b64_json"]
    return time.perf_counter()


def _served(pipe) -> float:
    """Counted from the first answer to the last, so that the queue's filling does not count."""
    import uvicorn

    from zimage.serve import app
    from zimage.serve.exchange import Desk
    from zimage.serve.lora_folder import LoraFolder
    from zimage.service.worker import Studio

    desk, listener = Desk(Studio(lambda: pipe, None, True), LoraFolder(None), 64), app.listen("127.0.0.1", 0)
    server = uvicorn.Server(uvicorn.Config(app.make_app(desk, "random", None), log_level="warning", ws="none"))
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    try:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/images/generations"
        times = sorted(json.loads(subprocess.check_output([sys.executable, __file__, url])))
    finally:
        server.should_exit = True
        thread.join()
    return (len(times) - 1) / (times[-1] - times[0])


def _batch(pipe) -> float:
    """As `generate --prompts` draws and saves, from the first file to the last."""
    from zimage.batch.drawing import Run
    from zimage.batch.folder import BatchFolder
    from zimage.pictures.reading import Photos
    from zimage.request.request import Request

    rows = [(line, Request(f"a lovely dog, number {line}", seed=line)) for line in range(1, 2 + BARE_PICTURES)]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        paths = Run(pipe, Photos(), True, None).many_prompts(Path("prompts"), rows, BatchFolder(Path(folder), ".png"))
        return (len(paths) - 1) / (paths[-1].stat().st_mtime - paths[0].stat().st_mtime)


def measure(_: object) -> dict:
    from engine import full_size, seconds

    from zimage.request.request import Request

    result = {}
    for quant in (None, "int8"):
        pipe = full_size(quant)
        times = [
            seconds(lambda i=i, pipe=pipe: pipe.draw(Request(f"a cat, number {i}"))) for i in range(2 + BARE_PICTURES)
        ]
        result[quant or "bf16"] = {
            "bare": BARE_PICTURES / sum(times[2:]),
            "served": _served(pipe),
            "batch": _batch(pipe),
        }
    return result


if __name__ == "__main__":
    with ThreadPoolExecutor(CLIENTS) as pool:
        print(json.dumps(list(pool.map(_ask, [sys.argv[1]] * REQUESTS, range(REQUESTS)))))
