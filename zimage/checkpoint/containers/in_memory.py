"""Tensors that another program holds, read as if each were a file. So every stored format works from memory too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from zimage.checkpoint.containers.headers import Header
from zimage.checkpoint.containers.stored import BYTE_TYPES, FLOAT_TYPES, Stored
from zimage.errors import CheckpointError

TYPE_NAMES = {dtype: name for name, dtype in (FLOAT_TYPES | BYTE_TYPES).items()} | {torch.float8_e8m0fnu: "F8_E8M0"}


@dataclass(frozen=True, eq=False)
class InMemory:
    path: str
    """Errors call it by this name."""
    tensor: Tensor

    def open(self) -> "_Stream":
        return _Stream(self.tensor.detach().reshape(-1).view(torch.uint8))

    def has_changed(self, stream: Any) -> bool:
        return False


class _Stream:
    def __init__(self, data: Tensor) -> None:
        self.data, self.position = data, 0

    def seek(self, position: int) -> None:
        self.position = position

    def readinto(self, target: Any) -> int:
        source = self.data[self.position : self.position + len(target)]
        if source.is_cpu:  # The reader has a thread for each core already, and torch's copy would start more.
            numpy.frombuffer(target, numpy.uint8)[: len(source)] = source.numpy()
        else:
            torch.frombuffer(target, dtype=torch.uint8)[: len(source)].copy_(source)
        return len(source)

    def close(self) -> None:
        """The tensor is its owner's."""


def header_of(tensors: Mapping[str, Tensor]) -> Header:
    stored = {}
    for name, tensor in tensors.items():
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
            kind = "no values" if tensor.is_meta else f"the class {type(tensor).__name__}"
            raise CheckpointError(f"the tensor {name} has {kind}, so zimage cannot read it")
        dtype = TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
        stored[name] = Stored(InMemory(name, tensor), dtype, tuple(tensor.shape), 0, tensor.nbytes)
    return Header("safetensors", stored, {})
