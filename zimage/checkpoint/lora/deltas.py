"""What a LoRA adds to some rows of a weight."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Delta:
    kind: Literal["product", "kronecker", "hadamard", "whole"]
    factors: tuple[Tensor, ...]
    """These are up and down, the two sides of a Kronecker product, two such pairs, or the difference itself."""
    scale: float
    first_row: int
    rows: int
    magnitude: Tensor | None = None
    """A DoRA gives the changed rows these lengths, [rows, 1], or the changed columns these, [1, width]."""
    gain: Tensor | None = None
    """The factors that give those lengths, once the weight is known."""
    strength: float = 1
    share: float = 0
    """Its size at strength 1 over the weight's, once that is known."""

    def to(self, device: torch.device, dtype: torch.dtype) -> "Delta":
        return replace(self, factors=tuple(factor.to(device, dtype) for factor in self.factors))

    def fitted_to(self, weight: Tensor) -> "Delta":
        """Returns a DoRA with its gain. `weight` is the whole one, in FP32."""
        assert self.magnitude is not None
        changed = weight[self.first_row : self.first_row + self.rows].clone()
        self._add_difference(changed, 0, self.scale)
        lengths = changed.norm(dim=int(self.magnitude.shape[1] == 1), keepdim=True)
        return replace(self, gain=self.magnitude.to(weight) / lengths.clamp_min(torch.finfo(weight.dtype).tiny))

    def add_to(self, weight: Tensor, first_row: int = 0) -> None:
        """`weight` is the whole one's rows from `first_row` on, of which any number may be ours."""
        start = max(first_row, self.first_row)
        end = min(first_row + len(weight), self.first_row + self.rows)
        if start >= end:
            return
        target = weight[start - first_row : end - first_row]
        start, end = start - self.first_row, end - self.first_row
        if self.gain is None:
            self._add_difference(target, start, self.strength * self.scale)
            return
        changed = target.to(torch.float32, copy=True)
        self._add_difference(changed, start, self.scale)
        changed *= self.gain.to(weight.device).expand(self.rows, -1)[start:end]
        target.copy_(torch.lerp(target.float(), changed, self.strength))

    def _add_difference(self, target: Tensor, start: int, scale: float) -> None:
        own = slice(start, start + len(target))
        left, *right = self.factors
        if self.kind == "product":
            target.addmm_(left[own].to(target), right[0].to(target), alpha=scale)
        elif self.kind == "whole":
            target.add_(left[own].to(target), alpha=scale)
        elif self.kind == "hadamard":
            first, second = (up[own].to(target) @ down.to(target) for up, down in (self.factors[:2], self.factors[2:]))
            target.addcmul_(first, second, value=scale)
        else:
            rows = torch.arange(own.start, own.stop, device=target.device)
            height = len(right[0])
            outer, inner = left.to(target)[rows // height, :, None], right[0].to(target)[rows % height, None]
            target.view(len(target), left.shape[1], -1).addcmul_(outer, inner, value=scale)
