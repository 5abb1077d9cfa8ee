"""Lays out a matrix that stays at three to six bits, and has it filled."""

import torch
from torch import Tensor

from zimage.checkpoint.containers.stored import Stored, SvdQuantLayout
from zimage.checkpoint.reader import Reader
from zimage.formats.low_bits import LowBits
from zimage.formats.numbers import as_copyable
from zimage.formats.svdquant import SvdQuant, padded_rank
from zimage.loading.memory import Memory
from zimage.model.projections import PackedRows

# Every run of rows brings the whole of these fields.
NOT_BY_ROW = ("levels", "column_factors", "down")


def low_bit_matrix(part: Stored, row_scales: Tensor, memory: Memory, reader: Reader | None) -> LowBits | SvdQuant:
    """`row_scales` receives the scales of the INT8 codes that the matrix unpacks to."""
    whole = _laid_out(part, memory)

    def write(rows: slice, run: PackedRows | Tensor) -> None:
        assert isinstance(run, PackedRows)
        assert run.low_bits
        for name, tensor, values in zip(whole._fields, whole, run.low_bits, strict=True):
            as_copyable(tensor if name in NOT_BY_ROW else tensor[rows]).copy_(as_copyable(values))
        row_scales[rows] = run.rows.tensors["scale"]

    if reader:
        reader.each_run(part, part.shape[1], write)
    return whole


def _laid_out(part: Stored, memory: Memory) -> LowBits | SvdQuant:
    assert part.packing
    assert part.packing.low_bits
    (rows, width), layout, take = part.shape, part.packing.low_bits, memory.take
    packed = (
        take((rows, width * layout.bits // 8), torch.uint8),
        take((1 << layout.bits,), torch.float32),
        take((rows, layout.groups), layout.scale_type),
    )
    if not isinstance(layout, SvdQuantLayout):
        return LowBits(*packed)
    factors = take((rows, 1), torch.float32), take((width,), torch.float32)
    up, down = (take((length, padded_rank(layout.rank)), torch.float16) for length in (rows, width))
    return SvdQuant(*packed, *factors, up, down)
