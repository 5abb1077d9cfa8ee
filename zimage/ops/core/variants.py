"""The types that an op is declared for."""

from typing import NamedTuple

import torch
from torch import Tensor

from zimage.formats.codec import FLOATS

# As the kernels spell them.
TYPES = dict(
    zip(("f32", "f16", "bf16", "i8", "u8", "i32"), (*FLOATS, torch.int8, torch.uint8, torch.int32), strict=True)
)
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class Variant(NamedTuple):
    dtype: torch.dtype
    other: str = ""
    """The type or quantised format on the other side of an op that converts."""

    def __str__(self) -> str:
        return "/".join(filter(None, [TYPE_NAMES[self.dtype], self.other]))


def wide(x: Tensor) -> Tensor:
    """Returns x in the type that arithmetic is done in: FP32, unless x is wider."""
    return x if x.dtype == torch.float64 else x.float()
