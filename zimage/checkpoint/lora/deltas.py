"""What a LoRA adds to some rows of a weight."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Delta:
    kind: Literal["product", "kronecker", "hadamard", "whole"]
    factors: tuple[Tensor, ...]
    """The change is `up @ down` for a "product", `kron(left, right)` for a "kronecker", `(up1 @ down1) * (up2 @ down2)`
    for a "hadamard", and the one factor itself for a "whole"."""
    scale: float
    first_row: int
    rows: int
    magnitude: Tensor | None = None
    """For a DoRA, the lengths that the changed rows must have, [rows, 1], or those of the columns, [1, width]."""
    gain: Tensor | None = None
    """The factors that scale the changed rows or columns to `magnitude`. `fitted_to` sets them."""
    strength: float = 1

    def to(self, device: torch.device, dtype: torch.dtype) -> "Delta":
        return replace(self, factors=tuple(factor.to(device, dtype) for factor in self.factors))

    def fitted_to(self, weight: Tensor) -> "Delta":
        """Returns a DoRA with its gain. `weight` is the whole one, in FP32."""
        assert self.magnitude is not None
        changed = weight[self.first_row : self.first_row + self.rows].clone()
        self._add_difference(changed, 0, self.scale)
        by_rows = self.magnitude.shape[1] == 1
        lengths = changed.norm(dim=1 if by_rows else 0, keepdim=True)
        return replace(self, gain=self.magnitude.to(weight) / lengths.clamp_min(torch.finfo(weight.dtype).tiny))

    def add_to(self, weight: Tensor, first_row: int = 0) -> None:
        """`weight` holds some rows of the whole weight, from `first_row` on. Those in this delta's range change."""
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
        """Adds `scale` times the change to `target`, which has this delta's rows from `start` on."""
        rows = slice(start, start + len(target))
        if self.kind == "product":
            up, down = self.factors
            target.addmm_(up[rows].to(target), down.to(target), alpha=scale)
        elif self.kind == "whole":
            target.add_(self.factors[0][rows].to(target), alpha=scale)
        elif self.kind == "hadamard":
            up1, down1, up2, down2 = self.factors
            first = up1[rows].to(target) @ down1.to(target)
            second = up2[rows].to(target) @ down2.to(target)
            target.addcmul_(first, second, value=scale)
        else:
            # Row r of the Kronecker product is the outer product of left[r // len(right)] and right[r % len(right)].
            left, right = self.factors
            indices = torch.arange(rows.start, rows.stop, device=target.device)
            outer = left.to(target)[indices // len(right), :, None]
            inner = right.to(target)[indices % len(right), None]
            target.view(len(target), left.shape[1], -1).addcmul_(outer, inner, value=scale)
