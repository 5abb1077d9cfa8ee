"""Timing the very code that draws pictures, by stable-diffusion.cpp's protocol."""

import importlib.metadata
import platform
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from zimage import __version__, devices, ops
from zimage.cuda.card import why_no_kernels
from zimage.cuda.compiler import nvrtc_version
from zimage.engine.observers import StepClock
from zimage.pictures import saving
from zimage.pipeline.pipeline import ZImagePipeline
from zimage.request.request import BENCH_WARM_UP_STEPS, DEFAULT_STEPS, Request


def versions(device: torch.device) -> dict[str, str]:
    found = {"zimage": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if why_no_kernels(device) is None:
        found |= {name: importlib.metadata.version(name) for name in ("cuda-bindings", "cuda-core")}
        found["nvrtc"] = ".".join(map(str, nvrtc_version()))
    return found


def step_seconds(pipe: ZImagePipeline, request: Request) -> list[float]:
    clock = StepClock(pipe.device)
    pipe.draw(request, clock)
    return clock.seconds()


def mean_step(seconds: list[float]) -> float:
    return statistics.fmean(seconds[BENCH_WARM_UP_STEPS:])


def image_seconds(pipe: ZImagePipeline, request: Request) -> float:
    """From prompt to pixels on the host. The prompt is encoded anew."""
    pipe.load().recent_captions.clear()
    start = time.perf_counter()
    pipe.draw(request, lambda: None)
    return time.perf_counter() - start


def measure(pipe: ZImagePipeline, request: Request) -> dict[str, Any]:
    request, device = pipe.settle(request), pipe.device
    pipe.load()
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with ops.trace() as calls:
        steps = step_seconds(pipe, request)
    picture = replace(request, steps=DEFAULT_STEPS)
    return {
        "model": pipe.checkpoint.name,
        "random_weights": pipe.checkpoint.transformer.stored is None,
        "width": request.width,
        "height": request.height,
        "device": str(device),
        "card": devices.device_name(device),
        "dtype": devices.dtype_name(pipe.dtype),
        "quant": pipe.residence.quant,
        "plan": str(pipe.plan),
        "fused": any(reason is None for _, reason in calls),
        "step_seconds": steps,
        "it_per_s": 1 / mean_step(steps),
        "image_seconds": statistics.median(image_seconds(pipe, picture) for _ in range(5 if on_gpu else 1)),
        "peak_memory_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else _peak_host_bytes(),
        "versions": versions(device),
    }


def _peak_host_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def profile(pipe: ZImagePipeline, request: Request) -> dict[str, dict[str, float]]:
    """Where a warm picture's time goes, in seconds: by stage, and on a GPU by kernel."""
    request, marks = replace(request, steps=DEFAULT_STEPS), []
    image_seconds(pipe, request)

    def mark() -> None:
        devices.synchronize(pipe.device)
        marks.append(time.perf_counter())

    pipe.load().recent_captions.clear()
    mark()
    picture = pipe.draw(request, mark)
    mark()
    saving.encode(picture, ".png")
    mark()
    stages = {
        "text, noise and tables": marks[1] - marks[0],
        f"{DEFAULT_STEPS} steps": marks[-3] - marks[1],
        "VAE and pixels": marks[-2] - marks[-3],
        "PNG": marks[-1] - marks[-2],
    }
    kernels = kernel_seconds(lambda: image_seconds(pipe, request)) if pipe.device.type == "cuda" else {}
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
