"""zimage beside the floor and diffusers, in one run on one NVIDIA GPU.

    python scripts/random_checkpoint.py FOLDER
    python benchmarks/run.py FOLDER -o benchmarks/results.json
    python scripts/performance_doc.py

Sections can be named with --only, and some need no FOLDER. The comparisons with ComfyUI need comfy-kitchen, and
"hosts" and "in_comfyui" also need its checkout in COMFYUI_FOLDER.
"""

import argparse
import datetime
import gc
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import attention
import engine
import exactness
import hosts
import in_comfyui
import interfaces
import large_pictures
import live
import loras
import older_cards
import pictures
import proof
import quantized
import small_cards
import startup
import steering
import throughput
import torch
import waiting

from zimage.bench import timing

SECTIONS = {
    "startup": startup.measure,
    "proof": proof.measure,
    "engine": engine.measure,
    "growth": engine.measure_growth,
    "eight_bits": quantized.measure_eight_bits,
    "older_kernels": older_cards.measure_kernels,
    "older_cards": older_cards.measure_pictures,
    "attention": attention.measure,
    "waiting": waiting.measure,
    "steering": steering.measure,
    "files": quantized.measure_files,
    "small_cards": small_cards.measure,
    "loras": loras.measure,
    "large_pictures": large_pictures.measure,
    "interfaces": interfaces.measure,
    "throughput": throughput.measure,
    "live": live.measure,
    "exactness": exactness.measure,
    "hosts": hosts.measure,
    "in_comfyui": in_comfyui.measure,
    "pictures": pictures.measure,
}
NEED_FILES = {"startup", "files", "small_cards", "loras", "large_pictures", "interfaces", "exactness"}
NEED_FILES |= {"hosts", "in_comfyui"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--resume", action="store_true", help="add these sections to the output's")
    args = parser.parse_args()
    if args.folder is None and set(args.only) & NEED_FILES:
        parser.error("these sections need the folder that scripts/random_checkpoint.py wrote")

    results = {
        "date": datetime.date.today().isoformat(),
        "card": torch.cuda.get_device_name(),
        "versions": timing.versions(torch.device("cuda", 0)),
    }
    if args.resume:
        results = json.loads(args.output.read_text())
    for name in args.only:
        results[name] = SECTIONS[name](args.folder)
        if args.resume:
            results.setdefault("other_runs", {})[name] = torch.cuda.get_device_name()
        print(name, json.dumps(results[name]), flush=True)
        args.output.write_text(json.dumps(results, indent=1) + "\n")
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
