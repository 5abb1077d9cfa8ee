"""The full-size single files under a real cap on torch's allocator."""

import gc
from pathlib import Path

import torch
from engine import seconds
from startup import SINGLE_FILES

from zimage import ZImagePipeline, devices

# The cap in GiB, the quantisation, and the picture's side. No cap comes first, for the latents to compare with.
RUNS = [
    (None, None, 1024),
    (16, None, 1024),
    (8, None, 1024),
    (4, None, 1024),
    (None, "int8", 1024),
    (8, "int8", 1024),
    (8, "int8", 2048),
]


def _run(folder: Path, quant: str | None, side: int) -> tuple[dict, torch.Tensor]:
    pipe = ZImagePipeline.from_files(
        *(folder / name for name in SINGLE_FILES.values()), model=folder / "hub", quant=quant
    )
    pipe.to("cuda").set_progress_bar_config(disable=True)
    drawn = []

    def draw() -> None:
        drawn.append(
            pipe("a lovely cat", side, side, generator=torch.Generator().manual_seed(0), output_type="latent").images
        )

    draw() if side > 1024 else pipe("another prompt", side, side, 2)
    pipe.load().recent_captions.clear()
    times = {"text": seconds(lambda: pipe.load().caption(pipe.tokenize("a lovely cat"))), "steps": seconds(draw)}
    times["decode"] = seconds(lambda: pipe.decode(drawn[-1]))
    plan = {"text_released": bool(pipe.plan.away[0]), "streamed_blocks": len(pipe.plan.away[1])}
    return times | plan | {"peak_memory_bytes": torch.cuda.max_memory_reserved()}, drawn[-1].cpu()


def measure(folder: Path) -> list[dict]:
    rows, uncapped, device = [], {}, torch.device("cuda", 0)
    for cap, quant, side in RUNS:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        devices.cap_memory(device, cap or torch.inf)
        row, latents = _run(folder, quant, side)
        if cap is None:
            uncapped[quant, side] = latents
        same = torch.equal(latents, uncapped[quant, side]) if cap and (quant, side) in uncapped else None
        rows.append({"cap": cap, "quant": quant, "side": side, "same_latents": same} | row)
    devices.cap_memory(device, torch.inf)
    return rows
