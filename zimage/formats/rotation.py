"""The block Hadamard rotation that spreads outliers before a row is quantised. It is ComfyUI's `convrot`."""

import functools

import torch
from torch import Tensor

GROUPS = (256, 64, 16, 4, 1)


def group_for(mode: str, depth: int) -> int:
    """Returns the largest group that divides `depth`. FP8 gets 1, no rotation, since it is less exact when rotated."""
    return 1 if mode == "fp8" else next(group for group in GROUPS if depth % group == 0)


def hadamard(group: int, like: Tensor) -> Tensor:
    """Returns a Kronecker power of a 4x4 matrix that is -1/2 on the anti-diagonal and 1/2 elsewhere.

    It is symmetric and its own inverse, but it is not Sylvester's matrix.
    """
    factor = 0.5 - torch.eye(4, dtype=like.dtype, device=like.device).flip(0)
    return functools.reduce(torch.kron, [factor] * (group.bit_length() // 2), like.new_ones(1, 1))


def rotate(x: Tensor, group: int, matrix: Tensor | None = None) -> Tensor:
    """Multiplies each `group` of neighbours in a row by the matrix, which a caller may have made already."""
    matrix = hadamard(group, x) if matrix is None else matrix
    return (x.unflatten(-1, (x.shape[-1] // group, group)) @ matrix).flatten(-2)
