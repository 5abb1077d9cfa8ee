"""Times from a new process, with the files in the page cache. `python benchmarks/startup.py` needs no GPU."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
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


def _run(*arguments: object, repeats: int = 3, saves: Path | None = None, **environment: str) -> float:
    """Seconds until the process has ended or, with `saves`, until it last wrote that file."""

    def once() -> float:
        start = time.time()
        command = [sys.executable, *map(str, arguments)]
        subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=True, capture_output=True)
        return (saves.stat().st_mtime if saves else time.time()) - start

    return statistics.median(once() for _ in range(repeats))


def measure(folder: Path | None) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        picture = Path(scratch, "picture.png")
        generate = ["-m", "zimage", "generate", "-p", "a lovely cat", "-o", picture]
        result = {
            "import_torch": _run("-c", "import torch"),
            "help": _run("-m", "zimage", "--help"),
            "demo": _run(*generate, "--model", "demo"),
        }
        if folder is None:
            return result
        hub = folder.absolute() / "hub"
        singles = [part for flag, name in SINGLE_FILES.items() for part in (flag, hub.parent / name)]
        return result | {
            "hub_folder": _run(*generate, "--model", hub, saves=picture),
            "single_files": _run(*generate, "--model", hub, *singles, saves=picture),
            "first_ever": _run(
                *generate, "--model", hub, repeats=1, saves=picture, XDG_CACHE_HOME=scratch, CUDA_CACHE_DISABLE="1"
            ),
            "diffusers": _run("-c", DIFFUSERS, hub, picture, repeats=1, saves=picture),
        }


if __name__ == "__main__":
    print(json.dumps(measure(None)))
