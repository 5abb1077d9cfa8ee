"""What the kernels' proofs add to the first picture on a new card. Each picture is drawn by a new process.

The weights are random and made on the device, so no proof is hidden behind the reading of a file.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Each has the model's settings, and the card to imitate.
MODES = {
    "bf16": ({}, None),
    "int8, int8 attention": ({"quant": "int8", "attention": "int8"}, None),
    "fp16 as SM75": ({"dtype": "float16"}, 75),
}


def _first_picture(mode: str) -> dict:
    from zimage.cuda import verdicts
    from zimage.cuda.card import imitating
    from zimage.ops.core import proof
    from zimage.request.model import ModelSpec
    from zimage.request.request import Request
    from zimage.service.opening import open_engine

    seconds, prove = Counter(), proof._prove

    def timed(op, entry, device):
        proof._wait_for(device)  # The picture's own work is not the proof's.
        start = time.perf_counter()
        prove(op, entry, device)
        seconds[op.name] += time.perf_counter() - start

    proof._prove = timed
    settings, sm = MODES[mode]
    with imitating(sm):
        open_engine(ModelSpec(**settings), random_weights=True).generate(Request(prompt="a lovely cat")).to_pil()
    failures = list(verdicts.failures().values())
    return {"seconds": seconds.total(), "by_op": seconds, "entry_points": len(verdicts._known), "failures": failures}


def _in_new_process(mode: str, cache: str) -> dict:
    environment = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONPATH": str(ROOT)}
    run = subprocess.run([sys.executable, __file__, mode], env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(run.stdout)


def measure(_: object) -> dict:
    results = {}
    for mode in MODES:
        with tempfile.TemporaryDirectory() as cache:
            results[mode] = _in_new_process(mode, cache)
            if len(results) == 1:
                results[mode]["seconds_in_the_next_process"] = _in_new_process(mode, cache)["seconds"]
    return results


if __name__ == "__main__":
    print(json.dumps(_first_picture(sys.argv[1]) if sys.argv[1:] else measure(None)))
