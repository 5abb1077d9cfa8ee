"""Pictures a second for 16 clients of the API, the page and a batch, beside a bare loop. Run, it is the clients."""

import json
import sys
import tempfile
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from served import ask, run_client, serving

CLIENTS, REQUESTS, BARE_PICTURES = 16, 24, 8
PROMPTS = [f"a lovely cat, number {index}" for index in range(REQUESTS)]
# The page waits this long between its requests for news.
PAGE_PAUSE_SECONDS = 0.1


def _api_clients(port: int) -> list[float]:
    """Returns the time at which each picture arrived."""

    def draw(prompt: str) -> float:
        assert b"b64_json" in ask(port, "/v1/images/generations", {"prompt": prompt})
        return time.perf_counter()

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(draw, PROMPTS))


def _tab(port: int) -> list[str]:
    """Queues the prompts, follows their steps, and fetches each thumbnail. Returns the pictures' names."""
    news, names = json.loads(ask(port, "/gallery/changes")), []
    for prompt in PROMPTS:
        ask(port, "/gallery/queue", {"prompt": prompt})
    while len(names) < REQUESTS:
        time.sleep(PAGE_PAUSE_SECONDS)
        news = json.loads(ask(port, f"/gallery/changes?{urllib.parse.urlencode(news['seen'])}"))
        assert not any(prompt["error"] for prompt in news["queue"]), news["queue"]
        for picture in news["pictures"]:
            ask(port, f"/gallery/pictures/{picture['name']}?small=true")
            names.append(picture["name"])
    return names


def _rate(times: list[float]) -> float:
    """Counted from the first picture to the last, so that the queue's filling does not count."""
    return (len(times) - 1) / (max(times) - min(times))


def _served(engine) -> float:
    with serving(engine) as (port, _):
        return _rate(run_client(__file__, "api", port))


def _page(engine) -> float:
    with serving(engine) as (port, gallery):
        return _rate([(gallery / name).stat().st_mtime for name in run_client(__file__, "page", port)])


def _batch(engine) -> float:
    """As `generate --prompts` draws and saves, from the first file to the last."""
    from zimage.batch.drawing import draw_here, plan_batch, save_all
    from zimage.batch.folder import BatchFolder
    from zimage.batch.rows import Row
    from zimage.engine import Observer
    from zimage.pictures.encoding import Encoding
    from zimage.request.request import Request

    rows = [(n, Row(Request(prompt=f"a lovely dog, number {n}", seed=n))) for n in range(1, 2 + BARE_PICTURES)]
    with tempfile.TemporaryDirectory() as folder:
        tasks, paths = plan_batch(engine, Path("prompts"), rows, BatchFolder(Path(folder), ".png"), Encoding()), []
        save_all(draw_here(engine, tasks, Encoding(), Observer()), lambda _, path: paths.append(path))
        return _rate([path.stat().st_mtime for path in paths])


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
            "served": _served(engine),
            "page": _page(engine),
            "batch": _batch(engine),
        }
    return result


if __name__ == "__main__":
    client = {"api": _api_clients, "page": _tab}[sys.argv[1]]
    print(json.dumps(client(int(sys.argv[2]))))
