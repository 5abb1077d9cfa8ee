"""An op's time on a GPU, beside torch's own op and a plain copy of as many bytes."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from zimage import devices, ops
from zimage.conformance.trials import Trial
from zimage.cuda.graphs import capturing
from zimage.formats.tensor import QuantizedTensor
from zimage.ops.core.op import Cost

ROUNDS = 7
SPACER_BYTES = 1 << 30
# Without this pause after the previous trial's memory is freed, an H200 runs a random few trials 10% slower.
REST_SECONDS = 0.05


class Timing(NamedTuple):
    cost: Cost
    seconds: float
    torch_seconds: float | None
    """None where torch has no such op."""
    copy_seconds: float | None
    """None for an op that is bound by its arithmetic."""


def bulk_rows(device: torch.device) -> int:
    """Returns the rows of a bulk case: 1 GiB of 16-bit values if there is room, so that launching costs nothing."""
    return 65_536 if devices.capacity(device) > 40 * devices.GIB else 8192


def measure(trial: Trial, device: torch.device, rows: int) -> Timing:
    op = trial.op
    arguments = trial.arguments(device, bulk_rows=rows)
    rivals: dict[str, Callable[[], object]] = {"ours": lambda: op(*arguments)}
    with torch.no_grad(), ops.policy(demand=True, hopper=trial.hopper):
        cost = op.cost(op(*arguments), *arguments)
        if (in_torch := op.in_torch) and not any(isinstance(value, QuantizedTensor) for value in arguments):
            with contextlib.suppress(NotImplementedError):
                in_torch(*arguments)
                rivals["torch"] = lambda: in_torch(*arguments)
        rivals = {name: graphed(device, rival) for name, rival in rivals.items()}
        if cost.bytes:  # The copy is not captured, since at some sizes a graph copies a third slower.
            source, copy = (torch.empty(cost.bytes // 2, dtype=torch.uint8, device=device) for _ in range(2))
            source[: len(source) // 8 * 8].view(torch.int64).random_()
            rivals["copy"] = lambda: copy.copy_(source)
        seconds = race(device, rivals)
    rivals.clear()
    torch.cuda.empty_cache()  # Nothing else can reuse the graphs' memory.
    return Timing(cost, seconds["ours"], seconds.get("torch"), seconds.get("copy"))


def graphed(device: torch.device, call: Callable[[], object]) -> Callable[[], object]:
    """Captures the call, so that neither Python nor a quantiser's wait for its check of the input is timed."""
    with torch.cuda.stream(torch.cuda.Stream(device)), capturing(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def race(device: torch.device, rivals: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Returns median times. Before each call a large fill empties L2, and keeps the GPU busy while Python launches."""
    stream = torch.cuda.current_stream(device)
    spacer = torch.empty(SPACER_BYTES, dtype=torch.uint8, device=device)
    marks: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in rivals}
    stream.synchronize()
    time.sleep(REST_SECONDS)
    for name, rival in list(rivals.items()) * ROUNDS:
        spacer.zero_()
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        rival()
        marks[name].append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))
    stream.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs) / 1000 for name, pairs in marks.items()}
