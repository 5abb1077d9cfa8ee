"""Inputs on which an op is checked and timed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.tensor import QuantizedTensor, bytes_shape, from_blocks
from zimage.ops.core.variants import TYPES, Variant

BULK_WIDTH = 8192
# This shape has just over 2^31 values.
HUGE = (1 << 18) + 3, BULK_WIDTH


class TooLarge(Exception):
    """A case has more values than its caller can afford."""


class OperandMaker:
    """Makes seeded random operands for one variant. No weight is exactly 0 or 1, which could hide a skipped step."""

    def __init__(
        self, device: torch.device, variant: Variant, bulk_rows: int = 4096, max_values: float = math.inf
    ) -> None:
        self.device = device
        self.values_left = max_values
        self.dtype, self.other = variant
        self.bulk = bulk_rows, BULK_WIDTH
        """A shape that is larger than the L2 cache."""
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        """Returns noise in FP32."""
        self._spend(shape)
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def _spend(self, shape: tuple[int, ...]) -> None:
        self.values_left -= math.prod(shape)
        if self.values_left < 0:
            raise TooLarge

    def noise(self, *shape: int, size: float = 1) -> Tensor:
        """Returns noise in the variant's type."""
        return self.normal(*shape).mul_(size).to(self.dtype)

    def values(self, *values: float) -> Tensor:
        return torch.tensor(values, device=self.device).to(self.dtype)

    def integers(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        self._spend(shape)
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.randint(least, most + 1, shape, generator=self.generator, device=self.device, dtype=dtype)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)

    def rows(self, *shape: int, size: float = 1, strided: bool = False) -> Tensor:
        """Returns activations. A few channels are 16 times the rest, and the third row, if there is one, is zero."""
        width = shape[-1] + 16 if strided else shape[-1]
        x = self.normal(*shape[:-1], width).mul_(size)
        x[..., 3::101] *= 16
        x[2:3] = 0
        return x.to(self.dtype)[..., 8:-8] if strided else x.to(self.dtype)

    def weight(self, *shape: int) -> Tensor:
        weight = self.normal(*shape)
        return (weight / weight[0].numel() ** 0.5).to(self.dtype)

    def factors(self, *shape: int) -> Tensor:
        return 1 + 0.3 * self.normal(*shape)

    def rope(self, tokens: int, head_dim: int) -> Tensor:
        angles = 3 * self.normal(tokens, head_dim // 2)
        return torch.stack([angles.cos(), angles.sin()], dim=-1)

    def stored(self, *shape: int, margin: int = 0) -> Tensor | QuantizedTensor:
        """Returns a tensor in the variant's other type. A block format gets random bytes.

        With a margin it is a view, whose rows leave out that many values or blocks on each side.
        """
        layout = BLOCK_FORMATS.get(self.other)
        if layout is None:
            x = self.normal(*shape[:-1], shape[-1] + 2 * margin).to(TYPES[self.other])
            return x[..., margin : margin + shape[-1]]
        *outer, width = bytes_shape(shape, self.other)
        data = self.integers(*outer, width + 2 * margin * layout.bytes)
        if self.other == "mxfp4":
            data[..., :: layout.bytes].clamp_(max=254)  # Readers disagree on the scale that stands for NaN.
        return from_blocks(data.narrow(-1, margin * layout.bytes, width), self.other, shape, self.dtype)


@dataclass(frozen=True)
class Case:
    name: str
    arguments: Callable[[OperandMaker], tuple[Any, ...]]
    large: bool = False
    """A large case is too slow for a CPU or a sanitizer. These are the ones that are timed."""
    huge: bool = False
    """A huge case has over 2^31 values. It tests only indexing, so the result must be exactly the reference's."""
    only: Callable[[Variant], bool] = lambda _: True
    """Says which variants the case is for."""
    raises: str | None = None
    """For bad input, a pattern that the InputError must match."""
    sensitivity: float = 1
    """How much more than usual these inputs magnify the reference's FP32 roundings."""


def has_fp32_range(variant: Variant) -> bool:
    return variant.dtype != torch.float16


def only_bf16(*others: str) -> Callable[[Variant], bool]:
    """Selects the BF16 variants with one of these other types or, if none is given, with no other type."""
    return lambda variant: variant.dtype == torch.bfloat16 and variant.other in (others or ("",))
