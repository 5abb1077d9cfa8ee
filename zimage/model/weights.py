"""Where a network's constructor gets its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zimage.ops import activation_dtype

Provider = Callable[[str, tuple[int, ...], torch.dtype, torch.device], Tensor]


@dataclass(frozen=True)
class Weights:
    """Tensors by name and shape. Their values may arrive later, so a constructor takes only views of them."""

    provide: Provider
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""

    def __truediv__(self, scope: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{scope}.")

    def matrix(self, name: str, *shape: int) -> Tensor:
        """In the model's precision."""
        return self.provide(self.prefix + name, shape, self.dtype, self.device)

    def activation(self, name: str, *shape: int) -> Tensor:
        """In the type of the values that it meets."""
        return self.provide(self.prefix + name, shape, activation_dtype(self.dtype), self.device)

    def fp32(self, name: str, *shape: int) -> Tensor:
        return self.provide(self.prefix + name, shape, torch.float32, self.device)

    def table(self, name: str, *shape: int) -> Tensor:
        """In main memory, for a matrix of which only a few rows are ever read."""
        return self.provide(self.prefix + name, shape, self.dtype, torch.device("cpu"))
