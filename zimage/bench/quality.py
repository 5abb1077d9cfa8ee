"""How far each faster or smaller mode's pictures are from the exact ones."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from zimage.engine import Engine, why_unavailable
from zimage.request.model import QUANT_MODES
from zimage.request.request import Request
from zimage.sampling.caching import MIN_CACHED_STEPS

PROMPTS = (
    "a close-up portrait of an old fisherman with a grey beard, in soft window light",
    'a bakery\'s shop front with a painted sign that reads "FRESH BREAD DAILY"',
    "a red fox in deep snow at dawn, wildlife photograph",
    "two hands shuffling a deck of playing cards on a green table",
    "一座江南水乡的石桥，清晨薄雾，水墨画",
    "an aerial view of a crowded market square, with hundreds of small umbrellas",
)
DEMO_PROMPTS = (
    "a red circle",
    "a blue square in the top left",
    "a green triangle on the right",
    "a purple diamond at the bottom",
    "a yellow circle in the top right",
    "a black square in the bottom left",
)
WINDOW = 7


class Mode(NamedTuple):
    quant: str | None = None
    attention: str | None = None
    progressive: bool | None = None
    cache: bool | None = None

    @property
    def name(self) -> str:
        attention = self.attention and f"{self.attention} attention"
        parts = self.quant, attention, self.progressive and "progressive", self.cache and "cache"
        return " + ".join(str(part) for part in parts if part)


class Result(NamedTuple):
    mode: str | None
    pictures: list[Image.Image]
    psnr: float
    worst_psnr: float
    ssim: float


def _channels(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(picture, np.float64) / 255).permute(2, 0, 1)


def psnr(a: Image.Image, b: Image.Image) -> float:
    error = (_channels(a) - _channels(b)).square().mean().item()
    return -10 * math.log10(error) if error else math.inf


def ssim(a: Image.Image, b: Image.Image) -> float:
    """Returns Wang and others' index, over every 7x7 window of each colour, with sample variances."""
    x, y = _channels(a), _channels(b)
    mean_x, mean_y, xx, yy, xy = F.avg_pool2d(torch.stack([x, y, x * x, y * y, x * y]), WINDOW, 1)
    unbiased, product, squares = WINDOW**2 / (WINDOW**2 - 1), mean_x * mean_y, mean_x**2 + mean_y**2
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * unbiased * (xy - product) + 0.03**2) / (unbiased * (xx + yy - squares) + 0.03**2)
    return (brightness * structure).mean().item()


def modes_to_compare(engine: Engine, request: Request) -> dict[str, Mode]:
    """Returns the mode that was asked for, or else every one that the device has, by name."""
    model = engine.description
    modes = [Mode(model.quant, model.attention, request.progressive, request.cache)]
    steps = engine.prepare(request).steps
    if not modes[0].name:
        modes = [Mode(quant) for quant in QUANT_MODES if not why_unavailable(quant, model.device)]
        modes += [Mode(attention="int8"), Mode("int8", "int8"), Mode(progressive=True)]
        modes += [Mode(cache=True)] if steps >= MIN_CACHED_STEPS else []
    return {mode.name: mode for mode in modes}


def in_mode(engine: Engine, request: Request, mode: Mode) -> tuple[Engine, list[Request]]:
    """Returns an engine for the mode, on the same files, and a request for each of the fixed prompts."""
    prompts = DEMO_PROMPTS if engine.description.name == "demo" else PROMPTS
    request = replace(request, progressive=mode.progressive, cache=mode.cache)
    own = engine.with_spec(replace(engine.description.spec, quant=mode.quant, attention=mode.attention))
    return own, [replace(request, prompt=text, seed=seed) for seed, text in enumerate(prompts)]


def score(mode: str | None, pictures: list[Image.Image], truths: list[Image.Image]) -> Result:
    ratios = list(map(psnr, pictures, truths))
    return Result(mode, pictures, statistics.fmean(ratios), min(ratios), statistics.fmean(map(ssim, pictures, truths)))


def compare(engine: Engine, request: Request, modes: dict[str, Mode]) -> Iterator[Result]:
    """Yields the exact pictures, then each mode's. One model is loaded at a time."""
    truths: list[Image.Image] = []
    for name, mode in [(None, Mode()), *modes.items()]:
        own, requests = in_mode(engine, request, mode)
        pictures = [generated.to_pil() for generated in own.generate_many(requests)]
        own.unload()
        truths = truths or pictures
        yield score(name, pictures, truths)
