"""What a LoRA adds to some rows of a weight."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Delta:
    kind: Literal["product", "kronecker", "whole"]
    factors: tuple[Tensor, ...]
    """These are up and down, the two sides of a Kronecker product, or the difference itself."""
    scale: float
    first_row: int
    rows: int

    def to(self, device: torch.device, dtype: torch.dtype) -> "Delta":
        return replace(self, factors=tuple(factor.to(device, dtype) for factor in self.factors))

    def add_to(self, weight: Tensor, first_row: int = 0) -> None:
        """`weight` is the whole one's rows from `first_row` on, of which any number may be ours."""
        start = max(first_row, self.first_row)
        end = min(first_row + len(weight), self.first_row + self.rows)
        if start >= end:
            return
        target = weight[start - first_row : end - first_row]
        left, *right = self.factors
        start, end = start - self.first_row, end - self.first_row
        if self.kind == "product":
            target.addmm_(left[start:end].to(weight), right[0].to(weight), alpha=self.scale)
        elif self.kind == "whole":
            target.add_(left[start:end].to(weight), alpha=self.scale)
        else:
            rows = torch.arange(start, end, device=weight.device)
            height = len(right[0])
            outer, inner = left.to(weight)[rows // height, :, None], right[0].to(weight)[rows % height, None]
            target.view(end - start, left.shape[1], -1).addcmul_(outer, inner, value=self.scale)
