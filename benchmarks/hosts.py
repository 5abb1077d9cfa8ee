"""zimage by itself, inside ComfyUI and inside diffusers, beside each host's own code.

Each rival has a new process, which saves one picture and then times its warm steps and pictures. ComfyUI's rivals need
its checkout in COMFYUI_FOLDER. They call its loaders and its sampler as its nodes do, without its server.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from loras import RANK, write_lora

from zimage.checkpoint.checkpoint import open_transformer
from zimage.request.model import ModelSpec

ROOT = Path(__file__).parent.parent
INT8 = {"quant": "int8", "attention": "int8"}
EXACT = {"quant": "none", "attention": "exact"}
RIVALS = {
    "zimage": ("ZImage", {}),
    "zimage_int8": ("ZImage", INT8),
    "diffusers": ("Diffusers", {}),
    "diffusers_compiled": ("Diffusers", {"compiled": True}),
    "accelerated": ("Diffusers", {"accelerate": EXACT}),
    "accelerated_int8": ("Diffusers", {"accelerate": INT8}),
    "comfyui": ("ComfyUI", {}),
    "comfyui_ck_attention": ("ComfyUI", {"flags": ["--use-ck-attention"]}),
    "comfyui_int8": ("ComfyUI", {"int8_file": True}),
    "comfyui_int8_ck_attention": ("ComfyUI", {"int8_file": True, "flags": ["--use-ck-attention"]}),
    "node": ("ComfyUI", {"node": EXACT}),
    "node_int8": ("ComfyUI", {"node": INT8}),
    "node_int8_as_sm89": ("ComfyUI", {"node": INT8, "as_sm": 89}),
}
# These also change LoRAs.
WITH_LORAS = ("diffusers", "accelerated_int8", "comfyui_int8_ck_attention", "node_int8")


def write_loras(folder: Path, count: int) -> list[Path]:
    transformer = open_transformer(ModelSpec(model=str(folder / "hub")))
    return [write_lora(folder / f"lora_{index}.safetensors", transformer, RANK) for index in range(count)]


def measure_one(name: str, folder: Path, loras: Sequence[Path] = ()) -> dict:
    kind, options = RIVALS[name]
    with tempfile.TemporaryDirectory() as scratch:
        picture = Path(scratch, "picture.png")
        command = [sys.executable, Path(__file__).with_name("rivals.py"), kind, json.dumps(options), folder, picture]
        start = time.time()
        printed = subprocess.check_output([*command, *loras], cwd=ROOT, text=True)
        return json.loads(printed.splitlines()[-1]) | {"cold": picture.stat().st_mtime - start}


def write_int8_file(folder: Path) -> None:
    if not (int8 := folder / "z_image_turbo_int8.safetensors").exists():
        convert = ["convert", "--diffusion-model", folder / "z_image_turbo_bf16.safetensors", "--quant", "int8"]
        subprocess.run([sys.executable, "-m", "zimage", *convert, "-o", int8], cwd=ROOT, check=True)


def measure(folder: Path) -> dict:
    folder = folder.absolute()
    write_int8_file(folder)
    # Kernels and bytecode are compiled once for all time, and torch.compile also keeps what it can on disk.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in ("zimage_int8", "zimage", "diffusers_compiled", "comfyui"):
        measure_one(name, folder)
    results, loras = {}, write_loras(folder, 3)
    for name in RIVALS:
        results[name] = measure_one(name, folder, loras if name in WITH_LORAS else ())
        print(name, results[name], file=sys.stderr, flush=True)
    return results
