"""From a change of Live's prompt to its picture's last byte, beside a warm picture. Run, it is the tab."""

import json
import statistics
import sys
import time

from served import ask, run_client, send, serving

SIDE, WARM_UPS, CHANGES = 512, 3, 20
PATH = "/gallery/live"


def _settings(prompt: str, side: int) -> dict:
    return {"prompt": prompt, "width": side, "height": side, "seed": 42}


def _change(port: int, prompt: str, side: int) -> float:
    start = time.perf_counter()
    assert ask(port, PATH, _settings(prompt, side)).startswith(b"\x89PNG")
    return time.perf_counter() - start


def _tab(port: int, side: int) -> dict:
    """A change comes either while nothing is drawn, or at some point of a picture that it then cancels."""
    times = [_change(port, f"a lovely cat, number {index}", side) for index in range(WARM_UPS + CHANGES)]
    when_idle, when_drawing = statistics.median(times[WARM_UPS:]), []
    for index in range(CHANGES):
        stale = send(port, PATH, _settings(f"a lovely dog, number {index}", side))
        time.sleep(when_idle * index / CHANGES)
        stale.close()
        when_drawing.append(_change(port, f"a lovely fox, number {index}", side))
    return {"when_idle": when_idle, "when_drawing": statistics.median(when_drawing)}


def compare(engine, side: int) -> dict:
    """Each picture has a new prompt, here and in the tab."""
    from engine import draw, seconds

    times = [
        seconds(lambda index=index: draw(engine, **_settings(f"a cat, number {index}", side)))
        for index in range(WARM_UPS + CHANGES)
    ]
    warm = statistics.median(times[WARM_UPS:])
    with serving(engine) as (port, _):
        live = run_client(__file__, port, side)
    return {"warm_picture": warm, **live, "in_warm_pictures": {name: each / warm for name, each in live.items()}}


def measure(_: object) -> dict:
    from engine import full_size

    return compare(full_size("int8"), SIDE)


if __name__ == "__main__":
    print(json.dumps(_tab(*map(int, sys.argv[1:]))))
