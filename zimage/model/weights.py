"""Where a network's constructor gets its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from zimage.model.precision import Precision
from zimage.model.projections import Projection

RowLookup = Callable[[list[int]], Tensor]
Inputs = ParamSpec("Inputs")
Output = TypeVar("Output")


class Provider(Protocol):
    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def projection(self, name: str, shape: tuple[int, ...], precision: Precision) -> Projection: ...

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> RowLookup: ...

    def layer(self, name: str, build: Callable[["Provider"], Callable[Inputs, Output]]) -> Callable[Inputs, Output]: ...


@dataclass(frozen=True)
class Weights:
    """Tensors by name and shape. Their values may arrive later, so a constructor takes only views of them."""

    provider: Provider
    device: torch.device
    precision: Precision
    prefix: str = ""

    def within(self, scope: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{scope}.")

    def matrix(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor in the type of the model's weights."""
        return self.provider.tensor(self.prefix + name, shape, self.precision.weights)

    def projection(self, name: str, features: int, depth: int) -> Projection:
        """Returns a matrix in the type of the model's weights, or a quantised one."""
        return self.provider.projection(self.prefix + name, (features, depth), self.precision)

    def wide(self, name: str, *shape: int) -> Tensor:
        return self.provider.tensor(self.prefix + name, shape, self.precision.wide)

    def inner(self, name: str, *shape: int) -> Tensor:
        return self.provider.tensor(self.prefix + name, shape, self.precision.inner)

    def fp32(self, name: str, *shape: int) -> Tensor:
        return self.provider.tensor(self.prefix + name, shape, torch.float32)

    def table(self, name: str, *shape: int) -> RowLookup:
        """Returns a function that gives rows in main memory. It suits a matrix of which few rows are ever read."""
        return self.provider.table(self.prefix + name, shape, self.precision.weights)

    def layer(self, name: str, build: Callable[["Weights"], Callable[Inputs, Output]]) -> Callable[Inputs, Output]:
        """Builds a layer, and returns only a callable, so that on a small card its weights can come and go."""
        # The layer keeps the lambda. If that referred to `self`, it would keep this provider and all that it holds.
        device, precision, prefix = self.device, self.precision, self.within(name).prefix
        return self.provider.layer(
            self.prefix + name, lambda provider: build(Weights(provider, device, precision, prefix))
        )
