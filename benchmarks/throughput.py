"""Pictures a second for 16 clients of the server and for a batch, beside a bare loop. Run, it is those clients."""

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
API_PATH, PAGE_PATH = "/v1/images/generations", "/gallery/draw"
TOKEN = "benchmark"


def _ask(url: str, index: int) -> float:
    """The page's way sends a form, and gets steps, previews and a picture that is saved in the gallery."""
    prompt, is_page = f"a lovely cat, number {index}", url.endswith(PAGE_PATH)
    form = f'--end\r\nContent-Disposition: form-data; name="prompt"\r\n\r\n{prompt}\r\n--end--\r\n'
    body, kind = (
        (form, "multipart/form-data; boundary=end") if is_page else (json.dumps({"prompt": prompt}), "application/json")
    )
    request = urllib.request.Request(url, body.encode(), {"Content-Type": kind, "X-Gallery-Token": TOKEN})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        assert (b"event: picture" if is_page else b"b64_json") in response.read()
    return time.perf_counter()


def _served(engine, path: str) -> float:
    """Counted from the first answer to the last, so that the queue's filling does not count."""
    from zimage.serve import app
    from zimage.serve.gallery import Gallery
    from zimage.serve.server import Server, listen
    from zimage.serve.state import ServerState
    from zimage.service.worker import Worker

    state, listener = ServerState(backend=Worker(lambda: engine)), listen("127.0.0.1", 0)
    folder = tempfile.TemporaryDirectory()
    routes = app.make_app(state, "random", None, Gallery(Path(folder.name)), gallery_token=TOKEN)
    server = Server(routes)
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    try:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
        times = sorted(json.loads(subprocess.check_output([sys.executable, __file__, url])))
    finally:
        server.should_exit = True
        thread.join()
        folder.cleanup()
    return (len(times) - 1) / (times[-1] - times[0])


def _batch(engine) -> float:
    """As `generate --prompts` draws and saves, from the first file to the last."""
    from zimage.batch.drawing import draw_here, plan_batch, save_all
    from zimage.batch.folder import BatchFolder
    from zimage.batch.prompt_files import Row
    from zimage.engine import Observer
    from zimage.pictures.encoding import Encoding
    from zimage.request.request import Request

    rows = [(n, Row(Request(prompt=f"a lovely dog, number {n}", seed=n))) for n in range(1, 2 + BARE_PICTURES)]
    with tempfile.TemporaryDirectory() as folder:
        tasks, paths = plan_batch(engine, Path("prompts"), rows, BatchFolder(Path(folder), ".png"), Encoding()), []
        save_all(draw_here(engine, tasks, Encoding(), Observer()), paths.append)
        return (len(paths) - 1) / (paths[-1].stat().st_mtime - paths[0].stat().st_mtime)


def measure(_: object) -> dict:
    from engine import draw, full_size, seconds

    result = {}
    for quant in (None, "int8"):
        engine = full_size(quant)
        times = [
            seconds(lambda i=i, engine=engine: draw(engine, prompt=f"a cat, number {i}"))
            for i in range(2 + BARE_PICTURES)
        ]
        result[quant or "bf16"] = {
            "bare": BARE_PICTURES / sum(times[2:]),
            "served": _served(engine, API_PATH),
            "page": _served(engine, PAGE_PATH),
            "batch": _batch(engine),
        }
    return result


if __name__ == "__main__":
    with ThreadPoolExecutor(CLIENTS) as pool:
        print(json.dumps(list(pool.map(_ask, [sys.argv[1]] * REQUESTS, range(REQUESTS)))))
