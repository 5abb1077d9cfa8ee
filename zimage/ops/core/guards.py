"""Notices writes that miss their tensor, and values that are never written."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MARGIN_BYTES = 512


class Guards(TorchFunctionMode):
    """Fills each tensor from `new_empty`, where launchers get their outputs, and a margin on each side with `byte`."""

    def __init__(self, byte: int) -> None:
        super().__init__()
        self.byte = byte
        self.buffers: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.new_empty:
            return function(*args, **kwargs or {})
        like, shape = args
        dtype = (kwargs or {}).get("dtype") or like.dtype
        shape = (shape,) if isinstance(shape, int) else shape
        size = math.prod(shape) * dtype.itemsize + 2 * MARGIN_BYTES
        self.buffers.append(torch.full([size], self.byte, dtype=torch.uint8, device=like.device))
        return self.buffers[-1][MARGIN_BYTES:-MARGIN_BYTES].view(dtype).view(shape)

    def intact(self) -> bool:
        margins = (margin for buffer in self.buffers for margin in (buffer[:MARGIN_BYTES], buffer[-MARGIN_BYTES:]))
        return all((margin.cpu() == self.byte).all() for margin in margins)
