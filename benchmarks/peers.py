"""diffusers, as installed and with its blocks compiled, by the protocol of `zimage bench`; and how exact each is."""

import statistics
from pathlib import Path

import diffusers
import torch
from engine import seconds
from torch import Tensor

from zimage import ZImagePipeline
from zimage.bench import timing
from zimage.bench.protocol import bench_request
from zimage.engine import StepTimer
from zimage.request.request import Request

SIZES = (1024, 512)


def _draw(pipe, size: int, steps: int = 8, **options) -> Tensor:
    request = bench_request(Request())
    generator = torch.Generator().manual_seed(request.seed)
    pipe.set_progress_bar_config(disable=True)
    return pipe(request.prompt, size, size, steps, guidance_scale=0.0, generator=generator, **options).images


def _time(pipe: diffusers.ZImagePipeline, size: int) -> dict:
    with (timer := StepTimer()).sampling(torch.device("cuda"), 40):
        _draw(pipe, size, 40, callback_on_step_end=lambda *_: timer.mark() or {})
    picture = statistics.median(seconds(lambda: _draw(pipe, size)) for _ in range(3))
    return {"step": timing.mean_step(timer.seconds()), "picture": picture}


def _psnr(picture: Tensor, truth: Tensor) -> float:
    return -10 * (picture.float() - truth).square().mean().log10().item()


def measure(folder: Path) -> dict:
    ours = _draw(ZImagePipeline.from_pretrained(folder / "hub", dtype=torch.bfloat16).to("cuda"), 512, output_type="pt")
    pipe = diffusers.ZImagePipeline.from_pretrained(folder / "hub", dtype=torch.float32, device_map="cuda")
    truth = _draw(pipe, 512, output_type="pt")
    for model in (pipe.text_encoder, pipe.transformer, pipe.vae):
        for weight in model.parameters():  # `to` would also round the text encoder's RoPE frequencies.
            weight.data = weight.data.bfloat16()
    result = {
        "diffusers_version": diffusers.__version__,
        "psnr_from_fp32": {"zimage": _psnr(ours, truth), "diffusers": _psnr(_draw(pipe, 512, output_type="pt"), truth)},
        "plain": {str(size): _time(pipe, size) for size in SIZES},
    }
    pipe.transformer.compile_repeated_blocks(dynamic=False)
    return result | {"compiled": {str(size): _time(pipe, size) for size in SIZES}}
