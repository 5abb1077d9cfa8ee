"""Eight-bit steps beside the BF16 floor, and steps from GGUF files beside our BF16 step."""

import statistics
from dataclasses import replace
from pathlib import Path

from engine import ROUNDS, full_size, protocol, seconds
from floor import Floor
from startup import SINGLE_FILES

from zimage.bench import timing
from zimage.checkpoint.checkpoint import open_transformer, random_checkpoint
from zimage.engine import Engine
from zimage.request.model import ModelSpec


def step(engine: Engine, size: int, steps: int, **settings: object) -> float:
    return timing.mean_step(timing.step_seconds(engine, protocol(size, steps, **settings)))


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}


def _from_file(path: Path, quant: str | None = None) -> Engine:
    checkpoint = replace(random_checkpoint(), transformer=open_transformer(ModelSpec(diffusion_model=path)))
    engine = Engine(checkpoint, ModelSpec(dtype="bfloat16", quant=quant))
    engine.load()
    return engine


def from_single_files(folder: Path, transformer: str | None = None, quant: str | None = None) -> Engine:
    """With `quant`, attention is in INT8 too."""
    files = {flag.removeprefix("--").replace("-", "_"): folder / name for flag, name in SINGLE_FILES.items()}
    if transformer:
        files["diffusion_model"] = folder / transformer
    return Engine.open(ModelSpec(model=str(folder / "hub"), quant=quant, attention=quant and "int8", **files))


def measure_eight_bits(_: object) -> dict:
    engines = {mode: full_size(mode) for mode in ("int8", "fp8")} | {
        "int8_attention": full_size("int8", attention="int8")
    }
    result = {}
    for engine in [*engines.values()] * 2:  # The second picture captures the text encoder's graph.
        timing.image_seconds(engine, protocol(512, 2))
    for size in (1024, 512):
        floor, rounds = Floor(size**2 // 256 + 32), []
        for _ in range(ROUNDS):
            rounds.append({"floor_step": timing.mean_step(floor.step_seconds(25))})
            for mode, engine in engines.items():
                rounds[-1][f"{mode}_step"] = step(engine, size, 25)
                rounds[-1][f"{mode}_picture"] = timing.image_seconds(engine, protocol(size, 8))
            small_steps = protocol(size, 8, progressive=True)
            rounds[-1]["progressive_picture"] = timing.image_seconds(engines["int8_attention"], small_steps)
        result[str(size)] = medians(rounds)
    result["2048"] = {
        f"{mode}_picture": min(timing.image_seconds(engines[mode], protocol(2048, 8)) for _ in range(2))
        for mode in ("int8", "int8_attention")
    }
    kernels = timing.profile(engines["int8_attention"], protocol(1024))["kernels"]
    return result | {"int8_kernels": dict(list(kernels.items())[:8])}


def measure_files(folder: Path) -> dict:
    engines = {
        "bf16": full_size(),
        **{mode: _from_file(folder / f"z_image_turbo-{mode}.gguf") for mode in ("Q8_0", "Q4_K")},
    }
    steps = medians([{name: step(engine, 1024, 20) for name, engine in engines.items()} for _ in range(ROUNDS)])
    sizes = {name: engine.plan().transformer.total for name, engine in engines.items()}
    engines.clear()
    single = folder / "z_image_turbo_bf16.safetensors"
    loads = {str(quant): seconds(lambda quant=quant: _from_file(single, quant)) for quant in (None, "int8")}
    return {"steps": steps, "transformer_bytes": sizes, "load_seconds": loads}
