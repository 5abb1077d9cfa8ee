"""The block Hadamard rotation that spreads outliers before eight bits are taken. It is ComfyUI's `convrot`."""

import functools

import torch
from torch import Tensor

GROUPS = (256, 64, 16, 4, 1)


def group_for(mode: str, depth: int) -> int:
    """Returns the largest that divides the rows. FP8 holds outliers by itself, and is less exact when rotated."""
    return 1 if mode == "fp8" else next(group for group in GROUPS if depth % group == 0)


def hadamard(group: int, like: Tensor) -> Tensor:
    """It is symmetric and its own inverse, but not Sylvester's: each factor has its -1 on the anti-diagonal."""
    factor = 0.5 - torch.eye(4, dtype=like.dtype, device=like.device).flip(0)
    return functools.reduce(torch.kron, [factor] * (group.bit_length() // 2), like.new_ones(1, 1))


def rotate(x: Tensor, group: int) -> Tensor:
    """Multiplies each `group` of neighbours in a row by the matrix."""
    return (x.unflatten(-1, (x.shape[-1] // group, group)) @ hadamard(group, x)).flatten(-2)
