"""Inputs on which an op's kernel is checked against its reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Draw:
    """Seeded random operands, harsher than plain noise. No weight is neutral, since that hides a skipped step."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def rows(self, *shape: int, size: float = 1, strided: bool = False) -> Tensor:
        """Activations with a few channels 16 times the rest and, among several rows, one of zeros."""
        x = self.normal(*shape[:-1], shape[-1] + 16 * strided) * size
        x[..., 3::101] *= 16
        x[2:3] = 0
        return x.to(self.dtype)[..., 8:-8] if strided else x.to(self.dtype)

    def weight(self, *shape: int) -> Tensor:
        weight = self.normal(*shape)
        return (weight / weight[0].numel() ** 0.5).to(self.dtype)

    def factors(self, *shape: int) -> Tensor:
        return 1 + 0.3 * self.normal(*shape)

    def turns(self, tokens: int, head_dim: int) -> Tensor:
        angles = 3 * self.normal(tokens, head_dim // 2)
        return torch.stack([angles.cos(), angles.sin()], dim=-1)


@dataclass(frozen=True)
class Case:
    name: str
    arguments: Callable[[Draw], tuple[Any, ...]]
    large: bool = False
    """Of the published model's size: too slow for a CPU or a sanitizer."""
