"""Noise, the schedule, and Euler's method."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from zimage.errors import InputError

Generators = torch.Generator | Sequence[torch.Generator] | None
Predict = Callable[[Tensor], Tensor]


def draw_noise(count: int, shape: tuple[int, ...], generator: Generators, device: torch.device) -> Tensor:
    """[count, *shape] in FP32, as diffusers draws it: on each generator's own device."""
    generators = [generator] if generator is None or isinstance(generator, torch.Generator) else list(generator)
    if len(generators) not in (1, count):
        raise InputError(f"there are {len(generators)} generators for {count} pictures; give one, or one for each")
    draw = functools.partial(torch.randn, (count // len(generators), *shape), dtype=torch.float32)
    return torch.cat([draw(generator=one, device=one.device if one else device).to(device) for one in generators])


def schedule(steps: int, shift: float) -> Tensor:
    """[steps + 1] noise levels from 1 to 0, on the CPU."""
    even = torch.linspace(1, 1 / steps, steps, dtype=torch.float32, device="cpu")
    return torch.cat([shift * even / (1 + (shift - 1) * even), even.new_zeros(1)])


def model_times(sigmas: Tensor) -> Tensor:
    """1 - sigma, rounded as the reference rounds it."""
    return (1000 - 1000 * sigmas[:-1]) / 1000


def guided(positive: Tensor, negative: Tensor, guidance: float) -> Tensor:
    return positive.float() + guidance * (positive.float() - negative)


def euler(x: Tensor, sigmas: Tensor, predictors: Iterator[Predict]) -> Iterator[Tensor]:
    """Yields x after each step. A predictor gives its step's direction from noise to picture."""
    for distance, predict in zip((sigmas[:-1] - sigmas[1:]).tolist(), predictors, strict=True):
        x = torch.add(x, predict(x), alpha=distance)
        yield x
