"""Times the very code that draws pictures."""

import contextlib
import itertools
import platform
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from zimage import devices, ops
from zimage.bench.protocol import PICTURE_STEPS, WARM_UP_STEPS
from zimage.cuda.card import toolchain, why_no_kernels
from zimage.engine import Engine, Observer, StepTimer
from zimage.pictures.encoding import Encoding
from zimage.request.request import Request
from zimage.version import __version__


def versions(device: torch.device) -> dict[str, str]:
    found = {"zimage": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if why_no_kernels(device) is None:
        found |= toolchain(device)
    return found


def step_seconds(engine: Engine, request: Request) -> list[float]:
    engine.generate(request, timer := StepTimer())
    return timer.seconds()


def mean_step(seconds: list[float]) -> float:
    return statistics.fmean(seconds[WARM_UP_STEPS:])


def image_seconds(engine: Engine, request: Request) -> float:
    """Returns the time from prompt to pixels on the host. The prompt is encoded anew."""
    engine.load(engine.prepare(request))
    engine.forget_prompts()
    start = time.perf_counter()
    engine.generate(request).to_pil()
    return time.perf_counter() - start


def measure(engine: Engine, request: Request) -> dict[str, Any]:
    model, device = engine.description, engine.description.device
    engine.load(resolved := engine.prepare(request))
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with ops.trace() as calls:
        steps = step_seconds(engine, request)
    picture = replace(request, steps=PICTURE_STEPS)
    return {
        "model": model.name,
        "random_weights": model.has_random_weights,
        "width": resolved.width,
        "height": resolved.height,
        "device": str(device),
        "card": devices.device_name(device),
        "dtype": devices.dtype_name(model.dtype),
        "quant": model.quant,
        "attention": model.attention or "exact",
        "plan": str(engine.plan()),
        "fused": any(reason is None for _, reason in calls),
        "step_seconds": steps,
        "it_per_s": 1 / mean_step(steps),
        "image_seconds": statistics.median(image_seconds(engine, picture) for _ in range(5 if on_gpu else 1)),
        "peak_memory_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else _peak_host_bytes(),
        "versions": versions(device),
    }


def _peak_host_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _StageTimer(Observer):
    """It waits for the device at each boundary, so that no stage is charged for another."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.marks: list[float] = []

    def mark(self) -> None:
        devices.synchronize(self.device)
        self.marks.append(time.perf_counter())

    @contextlib.contextmanager
    def sampling(self, device: torch.device, steps: int) -> Iterator[None]:
        self.mark()
        yield
        self.mark()


def profile(engine: Engine, request: Request) -> dict[str, dict[str, float]]:
    """Returns where a warm picture's time goes, in seconds: by stage, and on a GPU by kernel."""
    request = replace(request, steps=PICTURE_STEPS)
    image_seconds(engine, request)
    engine.forget_prompts()
    timer = _StageTimer(engine.description.device)
    timer.mark()
    picture = engine.generate(request, timer).to_pil()
    timer.mark()
    Encoding().encode(picture)
    timer.mark()
    names = "text, noise and tables", f"{PICTURE_STEPS} steps", "VAE and pixels", "PNG"
    stages = {name: end - start for name, (start, end) in zip(names, itertools.pairwise(timer.marks), strict=True)}
    kernels = kernel_seconds(lambda: image_seconds(engine, request)) if timer.device.type == "cuda" else {}
    return {"stages": stages, "kernels": kernels}


def kernel_seconds(work: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    seconds: Counter[str] = Counter()
    clock = min(event.time_range.start for event in events)
    # Our kernels start early and wait, so each is charged only from the end of the one before it.
    for event in sorted(events, key=lambda event: event.time_range.end):
        start = max(clock, event.time_range.start)
        seconds["(idle)"] += (start - clock) / 1e6
        seconds[event.name] += (event.time_range.end - start) / 1e6
        clock = event.time_range.end
    return dict(seconds.most_common())
