"""Rounding that keeps, on average, a change that is smaller than the type's step."""

import torch
from torch import Tensor

PERIOD = 1 << 24
# As fractions of the period, these are far from every simple ratio, so any patch of a matrix gets an even spread.
ROW_STRIDE, COLUMN_STRIDE = 12_664_745, 9_560_333
EXPONENT_BITS = 0x7F800000


def dither(like: Tensor, first_row: int) -> Tensor:
    """Returns a number from -1/2 to 1/2 for each place of a matrix. It is the same on every device, and every time."""
    rows = torch.arange(first_row, first_row + len(like), device=like.device) * ROW_STRIDE % PERIOD / PERIOD
    columns = torch.arange(like.shape[1], device=like.device) * COLUMN_STRIDE % PERIOD / PERIOD
    return (rows[:, None] + columns).frac_().sub_(0.5)


def faint_share(dtype: torch.dtype) -> float:
    """A change is faint if it is less than this share of its base. Plain rounding would lose over 5% of it."""
    return torch.finfo(dtype).eps / 2


def rounded_sum(base: Tensor, changed: Tensor, dtype: torch.dtype, first_row: int) -> Tensor:
    """Returns `changed` in `dtype`. Both are FP32. Rows that differ only faintly from `base` are dithered."""
    if dtype == torch.float32:
        return changed
    change, numbers = changed - base, torch.finfo(dtype)
    size = change.norm(dim=1, keepdim=True)
    faint = (size > 0) & (size < faint_share(dtype) * base.norm(dim=1, keepdim=True))
    # The change is added to the rounded base, since that is the weight that the picture has without it.
    target = change.add_(base.to(dtype).float())
    # `step` is the distance between neighbouring values of `dtype` at each target.
    step = (target.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_min_(numbers.tiny)
    step *= numbers.eps
    target.div_(step).add_(dither(base, first_row)).round_().mul_(step).clamp_(numbers.min, numbers.max)
    return torch.where(faint, target, changed).to(dtype)
