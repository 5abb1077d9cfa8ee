"""On a card that we have not measured, a short timing decides between our kernel and the library.

The verdict is kept on disk, so later processes skip the timing and give the same bytes. A verdict that was taken
while another program used the card may be wrong, so it holds only for this process.
"""

import hashlib
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from zimage import files
from zimage.cuda.card import card
from zimage.cuda.compiler import sources_digest

ROUNDS = 5
# Our kernel must take less than this share of the library's time, so that noise cannot choose the slower one.
MARGIN = 0.98
# Programs take turns on a card, a millisecond or more at a time. An idle card ends a tiny kernel much sooner.
BUSY_SECONDS = 0.0005
# Programs that run side by side, as under MPS, instead make a product's median time this much longer than its best.
UNSTEADY = 1.25

_verdicts: dict[tuple[torch.device, str], bool] = {}


def kernel_wins(device: torch.device, shape: str, ours: Callable[[], object], library: Callable[[], object]) -> bool:
    """Returns whether `ours` is the faster for this shape. Nothing can be timed during a capture, so there it loses."""
    if (device, shape) not in _verdicts:
        path = _folder(device) / shape
        try:
            verdict = path.read_text()
        except OSError:
            if torch.cuda.is_current_stream_capturing():
                return False
            ours_ms, library_ms = _time_in_turn(device, ours, library)
            verdict = "kernel" if min(ours_ms) < MARGIN * min(library_ms) else "library"
            if _is_steady(ours_ms) and _is_steady(library_ms) and not _is_busy(device):
                files.write_to_cache(path, verdict.encode())
        _verdicts[device, shape] = verdict == "kernel"
    return _verdicts[device, shape]


def _folder(device: torch.device) -> Path:
    conditions = repr((card(device), torch.__version__, sources_digest()))
    return files.cache_folder() / "timings" / hashlib.sha256(conditions.encode()).hexdigest()[:16]


def _time_in_turn(device: torch.device, *rivals: Callable[[], object]) -> list[list[float]]:
    """Returns each rival's times in ms. They take turns, so that both see the same clocks."""
    stream = torch.cuda.current_stream(device)
    marks = [stream.record_event(torch.cuda.Event(enable_timing=True))]
    for rival in rivals * ROUNDS:
        rival()
        marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return [times[index :: len(rivals)] for index in range(len(rivals))]


def _is_steady(times: list[float]) -> bool:
    return statistics.median(times) < UNSTEADY * min(times)


def _is_busy(device: torch.device) -> bool:
    """Returns whether a tiny kernel has to wait for its turn, though this stream has no other work."""
    stream, byte, waits = torch.cuda.current_stream(device), torch.empty(1, dtype=torch.uint8, device=device), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        byte.zero_()
        stream.synchronize()
        waits.append(time.perf_counter() - start)
    return statistics.median(waits) > BUSY_SECONDS
