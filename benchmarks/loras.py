"""A LoRA on every block: a picture that follows each kind of change, beside a plain picture."""

import gc
import itertools
import tempfile
from pathlib import Path

import torch
from engine import ROUNDS, draw, seconds
from quantized import from_single_files, medians, step
from safetensors.torch import save_file

from zimage import devices
from zimage.checkpoint.lora import keys
from zimage.checkpoint.names import dit_names
from zimage.checkpoint.part import Part
from zimage.engine import Engine
from zimage.request.inputs import InputLora

GGUF = "z_image_turbo-Q4_K.gguf"
# The transformer's file, the quantisation, and the cap in GiB.
SETUPS = {
    "bf16": (None, None, None),
    "int8": (None, "int8", None),
    "q4_k_as_int8": (GGUF, "int8", None),
    "int8_in_8_gib": (None, "int8", 8),
}
RANK, LARGE_RANK = 32, 128
# At this strength every row is dithered.
FAINT = 0.01


def write_lora(path: Path, transformer: Part, rank: int) -> Path:
    """Its keys are ai-toolkit's, which ComfyUI and diffusers read too."""
    tensors, targets = {}, keys.targets(transformer)
    for name in itertools.chain(*dit_names(transformer.config, hub=True).values()):
        if name.endswith(".weight") and any(part in name for part in (".to_", "feed_forward")):
            target = targets[name.replace(".", "_")]
            down = torch.randn(rank, target.width, device="cuda") / target.width**0.5
            up = torch.randn(target.rows, rank, device="cuda") / 100
            module = f"diffusion_model.{name.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": down.bfloat16(), f"{module}.lora_B.weight": up.bfloat16()}
    save_file(tensors, path)
    return path


def changes(engine: Engine, files: list[Path], large: Path) -> dict[str, float]:
    """The first two changes of a process also fill its caches, so they are timed apart."""

    def picture(file: Path | None = None, strength: float = 1) -> float:
        loras = (InputLora(file, strength),) if file else ()
        return seconds(lambda: draw(engine, prompt="a lovely cat", loras=loras))

    for _ in range(2):
        picture()
    first, *others = files
    result = {"first_change": picture(first), "second_change": picture(first, 0.9)}
    rounds = [
        {
            "unseen": picture(file),
            "new_strength": picture(file, 0.8),
            "faint": picture(file, FAINT),
            "used_before": picture(first),
            "none": picture(),
            "plain": picture(),
        }
        for file in others
    ]
    result |= medians(rounds)
    return result | {"unseen_large": picture(large), "new_strength_large": picture(large, 0.8)}


def measure(folder: Path) -> dict:
    result, device = {}, torch.device("cuda", 0)
    compressed = from_single_files(folder, GGUF)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        transformer = compressed._model.checkpoint.transformer
        files = [write_lora(Path(scratch, f"{index}.safetensors"), transformer, RANK) for index in range(1 + ROUNDS)]
        large = write_lora(Path(scratch, "large.safetensors"), transformer, LARGE_RANK)
        steps = {"step_with": (InputLora(files[0]),), "step_without": ()}
        result["compressed"] = {name: step(compressed, 1024, 15, loras=loras) for name, loras in steps.items()}
        del compressed
        for name, (file, quant, cap) in SETUPS.items():
            gc.collect()
            torch.cuda.empty_cache()
            devices.cap_memory(device, cap or torch.inf)
            result[name] = changes(from_single_files(folder, file, quant), files, large)
            print(name, result[name], flush=True)
    devices.cap_memory(device, torch.inf)
    return result
