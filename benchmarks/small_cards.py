"""The full-size single files under a real cap on torch's allocator."""

import functools
import gc
from pathlib import Path

import torch
from engine import seconds
from startup import SINGLE_FILES

from zimage import ZImagePipeline, devices
from zimage.request.request import Request

# The cap in GiB, the quantisation, and the picture's side. No cap comes first, for the latents to compare with.
RUNS = [
    (None, None, 1024),
    (16, None, 1024),
    (8, None, 1024),
    (4, None, 1024),
    (8, "int8", 1024),
]


def _pinned_copy_seconds(size: int) -> float:
    """The copy is made in pieces that fit under any cap."""
    pieces = 64
    host = torch.empty(size // pieces, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    return min(seconds(lambda: [device.copy_(host, non_blocking=True) for _ in range(pieces)]) for _ in range(2))


def _run(folder: Path, quant: str | None, side: int) -> tuple[dict, torch.Tensor]:
    files = (folder / name for name in SINGLE_FILES.values())
    pipe, drawn = ZImagePipeline.from_files(*files, model=folder / "hub", quant=quant), []
    request = pipe.engine.prepare(Request(prompt="a lovely cat", width=side, height=side))
    pipe.set_progress_bar_config(disable=True)

    def draw() -> None:
        generator = torch.Generator().manual_seed(0)
        drawn.append(pipe("a lovely cat", side, side, generator=generator, output_type="latent").images)

    times = {"load": seconds(lambda: pipe.engine.load(request))}
    pipe.engine.count_tokens(request.prompt)  # It reads the tokenizer, which no stage is to be charged for.
    times["text"] = seconds(lambda: pipe.engine._model.load().prompts.caption("a lovely cat"))
    times |= {"steps": seconds(draw), "decode": seconds(lambda: pipe.decode(drawn[0]))}
    prompts = pipe.engine._model.load().prompts
    times["later_text"] = min(seconds(functools.partial(prompts.caption, f"cat {count}")) for count in range(4))
    times["pinned_copy"] = _pinned_copy_seconds(sum(pipe.plan.text_encoder.layers.values()))
    plan = {"text_released": bool(pipe.plan.streamed_text_layers), "streamed_blocks": len(pipe.plan.streamed_blocks)}
    return times | plan | {"peak_memory_bytes": torch.cuda.max_memory_reserved()}, drawn[0].cpu()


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
        print(rows[-1], flush=True)
    devices.cap_memory(device, torch.inf)
    return rows
