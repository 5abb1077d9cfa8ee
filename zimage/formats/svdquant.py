"""Nunchaku's SVDQuant: a matrix of four-bit values plus one of low rank, and their order in its files."""

from typing import NamedTuple

import torch
from torch import Tensor

from zimage.formats.numbers import E2M1, as_copyable, to_fp32, unpack
from zimage.formats.rotation import group_for, rotate

# A file holds rows in tiles of this many, and the rank in tiles of 16. The rows' length is a multiple of a tile too.
TILE = 128
RANK_TILE = 16
# In memory, the rank is filled up to a multiple of this with zeros.
RANK_MULTIPLE = 32
INT4_GROUP, FP4_GROUP = 64, 16
INT4_LEVELS = (*range(8), *range(-8, 0))
FP4_LEVELS = (*E2M1, *(-value for value in E2M1))


class SvdQuant(NamedTuple):
    """The matrix is `levels[value] * its group's scale * row_factors * column_factors + up @ down.T`."""

    data: Tensor
    """[rows, width / 2] bytes. The earlier value has the lower bits."""
    levels: Tensor
    """[16] in FP32."""
    group_scales: Tensor
    """[rows, groups] in FP8 or BF16."""
    row_factors: Tensor
    """[rows, 1] in FP32."""
    column_factors: Tensor
    """[width] in FP32."""
    up: Tensor
    """[rows, rank] in FP16."""
    down: Tensor
    """[width, rank] in FP16."""

    def rotated(self) -> Tensor:
        """Returns the matrix in the type of the levels, with the rotation that its rows need for INT8."""
        dtype = self.levels.dtype
        values = self.levels[unpack(self.data, 4, 1).int()].view(*self.group_scales.shape, -1)
        values *= (to_fp32(self.group_scales) * self.row_factors)[..., None]
        matrix = values.flatten(1).mul_(self.column_factors).addmm_(self.up.to(dtype), self.down.to(dtype).T)
        return rotate(matrix, group_for("int8", matrix.shape[1]))


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_MULTIPLE


def in_fp16(up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """Scales each of down's columns to a peak of about 1, so that both factors lie well within FP16's range."""
    peaks = down.float().abs().amax(0)
    powers = torch.where(peaks > 0, peaks.log2().round().exp2(), 1)
    padding = 0, padded_rank(len(peaks)) - len(peaks)
    up, down = (torch.nn.functional.pad(each, padding).half() for each in (up * powers, down / powers))
    return up, down


# A file has each tensor in the order in which the lanes of Nunchaku's kernel read it. These functions take the flat
# values of whole tiles. In the lists of axes, r is a part of the row's number, with its weight, and c of the column's.


def ordered_data(flat: Tensor, rows: int) -> Tensor:
    """Returns [rows, width / 2] bytes."""
    # The axes are r128, c64, r16, r1, c8, r8, c32, and four bytes.
    return flat.view(rows // TILE, -1, 8, 8, 4, 2, 2, 4).permute(0, 2, 5, 3, 1, 6, 4, 7).reshape(rows, -1)


def ordered_scales(flat: Tensor, rows: int) -> Tensor:
    """Returns [rows, groups] for INT4's scales, and [rows, 1] for any vector."""
    # The axes are r128, c1, r16, r2, r8 and r1.
    return flat.view(rows // TILE, -1, 8, 4, 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(rows, -1)


def ordered_fp8_scales(flat: Tensor, rows: int) -> Tensor:
    """Returns [rows, groups] for FP4's scales."""
    # The axes are r128, c4, r1, r8, r32 and c1.
    tiles = as_copyable(flat).view(rows // TILE, -1, 8, 4, 4, 4)
    return tiles.permute(0, 4, 3, 2, 1, 5).reshape(rows, -1).view(flat.dtype)


def ordered_up(flat: Tensor, rows: int) -> Tensor:
    """Returns [rows, rank]."""
    # The axes are r16, c16, r1, c2, r8, c8 and c1.
    return flat.view(rows // 16, -1, 8, 4, 2, 2, 2).permute(0, 4, 2, 1, 5, 3, 6).reshape(rows, -1)


def ordered_down(flat: Tensor, width: int) -> Tensor:
    """Returns [width, rank]."""
    # The axes are r16, c16, c1, r2, c8, r8 and r1.
    return flat.view(width // 16, -1, 8, 4, 2, 2, 2).permute(0, 5, 3, 6, 1, 4, 2).reshape(width, -1)
