"""The types that an op is declared for."""

from typing import NamedTuple

import torch
from torch import Tensor

from zimage.formats.codec import FLOATS as FLOATS

# The keys are the types' names in the kernels.
TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i32": torch.int32,
}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class Variant(NamedTuple):
    dtype: torch.dtype
    other: str = ""
    """For an op with two types, such as a conversion, the name of the second type or quantised format."""

    def __str__(self) -> str:
        name = TYPE_NAMES[self.dtype]
        return f"{name}/{self.other}" if self.other else name


def wide(x: Tensor) -> Tensor:
    """Returns x in the type that arithmetic is done in: FP32, unless x is wider."""
    return x if x.dtype == torch.float64 else x.float()
