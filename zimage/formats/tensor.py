"""`QuantizedTensor`, and the modes that it can have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zimage.errors import InputError
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.numbers import E4M3_MAX

LARGEST_CODES = {"int8": 127.0, "fp8": E4M3_MAX}
CODE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
NVFP4_BLOCK = 16
# The other block formats can only be read.
WRITTEN_BLOCKS = tuple(name for name, layout in BLOCK_FORMATS.items() if layout.encode)
MODES = (*LARGEST_CODES, "nvfp4", *WRITTEN_BLOCKS)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """docs/quantization-library.md gives each mode's layout. `shape` and `dtype` are those of the original."""

    mode: str
    shape: torch.Size
    dtype: torch.dtype
    data: Tensor
    scale: Tensor | None = None
    tensor_scale: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def tensors(self) -> dict[str, Tensor]:
        named = {"data": self.data, "scale": self.scale, "tensor_scale": self.tensor_scale}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def count_blocks(shape: Sequence[int], size: int) -> int:
    if size < 1 or not shape or shape[-1] % size:
        raise InputError(
            f"the rows of {list(shape)} do not divide into blocks of {size}; pad them, or use int8 by channel"
        )
    return shape[-1] // size


def bytes_shape(shape: Sequence[int], mode: str) -> tuple[int, ...]:
    """Returns the shape of a tensor's data in a block format."""
    return *shape[:-1], count_blocks(shape, BLOCK_FORMATS[mode].values) * BLOCK_FORMATS[mode].bytes


def from_blocks(data: Tensor, mode: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> QuantizedTensor:
    """Takes the bytes of a GGUF tensor as they are. `shape` is in torch's order, the reverse of GGUF's."""
    if mode not in BLOCK_FORMATS:
        raise InputError(f"mode {mode!r} is not a block format; try one of {', '.join(BLOCK_FORMATS)}")
    needed = math.prod(bytes_shape(shape, mode))
    if data.dtype != torch.uint8 or data.numel() != needed:
        raise InputError(
            f"{list(shape)} in {mode} needs {needed} of torch.uint8, but the data is {data.numel()} of {data.dtype}"
        )
    return QuantizedTensor(mode, torch.Size(shape), dtype, data.reshape(bytes_shape(shape, mode)))
