"""Times from a new process, with the files in the page cache. `python benchmarks/startup.py` needs no GPU."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent
ROUNDS = 3
DIFFUSERS = """
import sys, torch, diffusers
pipe = diffusers.ZImagePipeline.from_pretrained(sys.argv[1], dtype=torch.bfloat16).to("cuda")
pipe("a lovely cat", num_inference_steps=8, guidance_scale=0.0).images[0].save(sys.argv[2])
"""
SINGLE_FILES = {
    "--diffusion-model": "z_image_turbo_bf16.safetensors",
    "--llm": "qwen_3_4b.safetensors",
    "--vae": "ae.sft",
}


def run(*arguments: object, saves: Path | None = None, **environment: str) -> float:
    """Seconds until the process has ended or, with `saves`, until it last wrote that file."""
    # An installed package has its bytecode, so no rival may be kept from caching its own.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment
    start = time.time()
    subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, check=True, capture_output=True)
    return (saves.stat().st_mtime if saves else time.time()) - start


def measure(folder: Path | None) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        picture = Path(scratch, "picture.png")
        generate = ["-m", "zimage", "generate", "-p", "a lovely cat", "-o", picture]
        rivals = {
            "import_torch": partial(run, "-c", "import torch"),
            "help": partial(run, "-m", "zimage", "--help"),
            "demo": partial(run, *generate, "--model", "demo"),
        }
        if folder:
            hub = folder.absolute() / "hub"
            singles = [part for flag, name in SINGLE_FILES.items() for part in (flag, hub.parent / name)]
            rivals["single_files"] = partial(run, *generate, "--model", hub, *singles, saves=picture)
            rivals["hub_folder"] = partial(run, *generate, "--model", hub, saves=picture)
            rivals["diffusers"] = partial(run, "-c", DIFFUSERS, hub, picture, saves=picture)
        # A host's speed drifts by half within minutes, so the rivals take turns.
        rounds = [{name: rival() for name, rival in rivals.items()} for _ in range(ROUNDS)]
        result = {name: statistics.median(one[name] for one in rounds) for name in rivals}
        if folder:
            result["first_ever"] = rivals["hub_folder"](XDG_CACHE_HOME=scratch, CUDA_CACHE_DISABLE="1")
        return result | {"rounds": rounds}


if __name__ == "__main__":
    print(json.dumps(measure(None)))
