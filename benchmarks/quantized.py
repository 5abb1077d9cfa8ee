"""Eight-bit steps beside the BF16 floor, and steps from GGUF files beside our BF16 step."""

import statistics
from dataclasses import replace
from pathlib import Path

import torch
from engine import ROUNDS, full_size, seconds
from floor import Floor

from zimage import ZImagePipeline
from zimage.bench import timing as benchmark
from zimage.checkpoint.checkpoint import open_transformer, random_checkpoint
from zimage.request.request import bench_request


def step(pipe: ZImagePipeline, size: int, steps: int) -> float:
    return benchmark.mean_step(benchmark.step_seconds(pipe, bench_request(size, size, steps)))


def _medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}


def _from_file(path: Path, quant: str | None = None) -> ZImagePipeline:
    checkpoint = replace(random_checkpoint(), transformer=open_transformer("", path))
    return ZImagePipeline(checkpoint, torch.bfloat16, quant).to("cuda")


def measure_eight_bits(_: object) -> dict:
    pipes, result = {mode: full_size(mode) for mode in ("int8", "fp8")}, {}
    for pipe in [*pipes.values()] * 2:  # The second picture captures the text encoder's graph.
        benchmark.image_seconds(pipe, bench_request(512, 512, 2))
    for size in (1024, 512):
        floor, rounds = Floor(size**2 // 256 + 32), []
        for _ in range(ROUNDS):
            rounds.append({"floor_step": benchmark.mean_step(floor.step_seconds(25))})
            for mode, pipe in pipes.items():
                rounds[-1][f"{mode}_step"] = step(pipe, size, 25)
                rounds[-1][f"{mode}_picture"] = benchmark.image_seconds(pipe, bench_request(size, size, 8))
        result[str(size)] = _medians(rounds)
    kernels = benchmark.profile(pipes["int8"], bench_request(1024, 1024))["kernels"]
    return result | {"int8_kernels": dict(list(kernels.items())[:8])}


def measure_files(folder: Path) -> dict:
    pipes = {
        "bf16": full_size(),
        **{mode: _from_file(folder / f"z_image_turbo-{mode}.gguf") for mode in ("Q8_0", "Q4_K")},
    }
    steps = _medians([{name: step(pipe, 1024, 20) for name, pipe in pipes.items()} for _ in range(ROUNDS)])
    sizes = {name: pipe.plan.transformer.total for name, pipe in pipes.items()}
    pipes.clear()
    single = folder / "z_image_turbo_bf16.safetensors"
    loads = {str(quant): seconds(lambda quant=quant: _from_file(single, quant)) for quant in (None, "int8")}
    return {"steps": steps, "transformer_bytes": sizes, "load_seconds": loads}
