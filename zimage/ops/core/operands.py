"""The tensors among an op's arguments and results."""

from dataclasses import replace
from typing import Any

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


def storage_bytes(tensor: Tensor) -> Tensor:
    """Returns all the memory that a view lies in, its gaps too."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def copied_to(values: tuple[Any, ...], device: torch.device) -> tuple[Any, ...]:
    """Copies the operands among the values. Views keep their strides and offsets, and still share what they shared."""
    copies: dict[int, Tensor] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, QuantizedTensor):
            return replace(value, **{name: copy(tensor) for name, tensor in value.tensors.items()})
        if not isinstance(value, Tensor):
            return tuple(map(copy, value)) if type(value) is tuple else value
        address = value.untyped_storage().data_ptr()
        if address not in copies:
            copies[address] = storage_bytes(value).to(device, copy=True)
        view = torch.empty(0, dtype=value.dtype, device=device)
        return view.set_(copies[address].untyped_storage(), value.storage_offset(), value.shape, value.stride())

    return tuple(map(copy, values))
