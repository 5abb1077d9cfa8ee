"""Noise, the schedule, and guidance."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Generators = torch.Generator | Sequence[torch.Generator] | None


def draw_noise(count: int, shape: tuple[int, ...], generator: Generators, device: torch.device) -> Tensor:
    """[count, *shape] in FP32, as diffusers draws it: on each generator's own device."""
    generators = [generator] if generator is None or isinstance(generator, torch.Generator) else list(generator)
    draw = functools.partial(torch.randn, (count // len(generators), *shape), dtype=torch.float32)
    return torch.cat([draw(generator=one, device=one.device if one else device).to(device) for one in generators])


def seed_of(generator: torch.Generator | None) -> int | None:
    """The seed that would give this generator's next numbers on any machine, if there is one."""
    if generator is None or generator.device.type != "cpu":
        return None
    seed = generator.initial_seed()
    return seed if torch.equal(generator.get_state(), torch.Generator().manual_seed(seed).get_state()) else None


def schedule(steps: int, shift: float, levels: Sequence[float] | None = None) -> Tensor:
    """Noise levels down to 0, on the CPU: one more than the steps. `levels` replace the even ones."""
    even = torch.linspace(1, 1 / steps, steps, dtype=torch.float32, device="cpu")
    even = even if levels is None else even.new_tensor(levels)
    return torch.cat([shift * even / (1 + (shift - 1) * even), even.new_zeros(1)])


def model_times(sigmas: Tensor) -> Tensor:
    """1 - sigma, rounded as the reference rounds it."""
    return (1000 - 1000 * sigmas[:-1]) / 1000


def noised(clean: Tensor, noise: Tensor, sigma: float) -> Tensor:
    return sigma * noise + (1 - sigma) * clean


class Guidance(NamedTuple):
    negative: Tensor
    """The caption to steer away from."""
    scale: float
    until: float | None = None
    """The model time, from 0 to 1, after which a step is not guided."""
    longest: float | None = None
    """The most that the guided direction's length may be, over the unguided one's."""

    def applies_at(self, time: float) -> bool:
        return self.until is None or time <= self.until

    def __call__(self, positive: Tensor, negative: Tensor) -> Tensor:
        guided = positive.float() + self.scale * (positive.float() - negative)
        return (
            guided * (self.longest * positive.float().norm() / guided.norm()).clamp(max=1) if self.longest else guided
        )
