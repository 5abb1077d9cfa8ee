"""A rank-32 LoRA on every block: what it adds to a step, and how long changing it takes."""

import statistics
from pathlib import Path

import torch
from engine import protocol, seconds
from quantized import step
from startup import SINGLE_FILES

from zimage import ZImagePipeline
from zimage.checkpoint.lora import keys

RANK = 32


def _lora(pipe: ZImagePipeline) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, target in keys.targets(pipe.engine._model.checkpoint.transformer).items():
        if any(part in name for part in ("_to_", "feed_forward")):
            down, up = torch.randn(RANK, target.width) / target.width**0.5, torch.randn(target.rows, RANK) / 100
            module = name.removesuffix("_weight")
            tensors |= {f"{module}.lora_A.weight": down.bfloat16(), f"{module}.lora_B.weight": up.bfloat16()}
    return tensors


def _changes(pipe: ZImagePipeline, steps: bool) -> dict:
    pipe.to("cuda").load_lora_weights(_lora(pipe), "a")
    held, rounds = torch.cuda.memory_allocated(), []
    torch.cuda.reset_peak_memory_stats()
    for strength in (1, 0.5):
        pipe.set_adapters("a", strength)
        rounds.append(seconds(lambda: pipe.engine.load(pipe.engine.prepare(protocol(1024, loras=pipe.loras)))))
    result = {"change_seconds": statistics.median(rounds), "extra_bytes": torch.cuda.max_memory_allocated() - held}
    if steps:
        result["step_with"] = step(pipe.engine, 1024, 25, loras=pipe.loras)
        result["step_without"] = step(pipe.engine, 1024, 25)
    return result


def measure(folder: Path) -> dict:
    files = [folder / name for name in SINGLE_FILES.values()]
    gguf = folder / "z_image_turbo-Q4_K.gguf"
    return {
        "single_files": _changes(ZImagePipeline.from_files(*files, model=folder / "hub"), steps=True),
        "hub_folder": _changes(ZImagePipeline.from_pretrained(folder / "hub"), steps=False),
        "gguf": _changes(ZImagePipeline.from_files(gguf, *files[1:], model=folder / "hub"), steps=True),
    }
