"""How far zimage and diffusers in BF16 each are from diffusers in FP32."""

from pathlib import Path

import diffusers
import torch
from torch import Tensor

from zimage import ZImagePipeline
from zimage.bench.protocol import bench_request
from zimage.request.request import Request


def _draw(pipe) -> Tensor:
    request = bench_request(Request())
    generator = torch.Generator().manual_seed(request.seed)
    pipe.set_progress_bar_config(disable=True)
    return pipe(request.prompt, 512, 512, 8, guidance_scale=0.0, generator=generator, output_type="pt").images


def _psnr(picture: Tensor, truth: Tensor) -> float:
    return -10 * (picture.float() - truth).square().mean().log10().item()


def measure(folder: Path) -> dict:
    ours = _draw(ZImagePipeline.from_pretrained(folder / "hub", dtype=torch.bfloat16).to("cuda"))
    pipe = diffusers.ZImagePipeline.from_pretrained(folder / "hub", dtype=torch.float32, device_map="cuda")
    truth = _draw(pipe)
    for model in (pipe.text_encoder, pipe.transformer, pipe.vae):
        for weight in model.parameters():  # `to` would also round the text encoder's RoPE frequencies.
            weight.data = weight.data.bfloat16()
    psnr = {"zimage": _psnr(ours, truth), "diffusers": _psnr(_draw(pipe), truth)}
    return {"diffusers_version": diffusers.__version__, "psnr_from_fp32": psnr}
