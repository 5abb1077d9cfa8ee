"""The tensors among an op's arguments and results."""

import torch
from torch import Tensor

from zimage.formats.tensor import QuantizedTensor

Operand = Tensor | QuantizedTensor


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, QuantizedTensor):
        return list(value.tensors.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(values))
