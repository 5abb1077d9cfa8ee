"""Enlarging and repainting beside a plain picture, and the same model on small cards. All is in INT8."""

import contextlib
import gc
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from engine import ROUNDS, seconds
from PIL import Image
from quantized import from_single_files, medians

from zimage import ZImagePipeline, devices
from zimage.request.request import Request

PROMPT = "a lovely cat"


def photo(size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)).resize(size)


def photo_and_mask() -> tuple[Image.Image, Image.Image]:
    """They have 12 megapixels, as a phone's photo does."""
    mask = Image.new("L", (4032, 3024))
    mask.paste(255, (1000, 800, 2600, 2200))
    return photo(mask.size), mask


def _pipeline(folder: Path) -> ZImagePipeline:
    pipe = ZImagePipeline(from_single_files(folder, quant="int8"))
    pipe.set_progress_bar_config(disable=True)
    return pipe


@contextlib.contextmanager
def _capped(gibibytes: float) -> Iterator[None]:
    gc.collect()
    torch.cuda.empty_cache()
    devices.cap_memory(torch.device("cuda", 0), gibibytes)
    yield
    devices.cap_memory(torch.device("cuda", 0), torch.inf)


def jobs(pipe: ZImagePipeline) -> dict[str, Callable[[], object]]:
    image, mask = photo_and_mask()
    draw = partial(pipe, PROMPT)
    return {
        "plain": draw,
        "hires_2": partial(draw, hires=2),
        "only_masked": partial(draw, image=image, mask_image=mask, only_masked=True),
        "enlarged_to_4096": partial(draw, image=photo((1024, 1024)), hires=4),
    }


def decoding(pipe: ZImagePipeline) -> dict[str, float]:
    """The time includes bringing back any blocks that left the card for the decoding."""
    request = pipe.engine.prepare(Request(prompt=PROMPT, width=2048, height=2048))
    pipe.engine.load(request)
    latent = torch.randn(16, 256, 256, device="cuda")
    first, *later = (seconds(lambda: (pipe.engine.decode(latent), pipe.engine.load(request))) for _ in range(4))
    return {"first": first, "later": statistics.median(later)}


def new_prompts(pipe: ZImagePipeline) -> list[float]:
    return [seconds(partial(pipe, f"{PROMPT}, number {index}")) for index in range(10)]


def measure(folder: Path) -> dict:
    pipe = _pipeline(folder)
    rivals = jobs(pipe)
    rounds = [{name: seconds(job) for name, job in rivals.items()} for _ in range(1 + ROUNDS)][1:]
    result: dict = medians(rounds)
    result["decoding"] = decoding(pipe)
    del pipe, rivals
    with _capped(8):
        result["decoding_in_8_gib"] = decoding(_pipeline(folder))
    with _capped(11):
        result["prompts_in_11_gib"] = new_prompts(_pipeline(folder))
    return result
