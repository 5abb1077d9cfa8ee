"""Unpacks values of three to six bits into the INT8 codes that they stand for."""

import torch
from torch import Tensor

from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.errors import InputError
from zimage.formats.low_bits import PLANES
from zimage.formats.numbers import to_fp32, unpack
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import ceil_div
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import Variant

THREADS = 256
RUN = 16
ROWS = 4
SOURCES = {
    bits: Source.of("quant/low_bits.cu", LOW_BITS=low, HIGH_BITS=high, THREADS=THREADS, RUN=RUN, ROWS=ROWS)
    for bits, (low, high) in PLANES.items()
}


def _bits(data: Tensor, levels: Tensor, group_scales: Tensor, out: Tensor) -> int:
    """Checks the shapes, and returns the bits of a value."""
    bits = levels.numel().bit_length() - 1
    levels_fit = bits in PLANES and levels.shape == (1 << bits,)
    matrix_fits = out.ndim == group_scales.ndim == 2 and out.shape[1] % 8 == 0 and len(group_scales) == len(out)
    if not (levels_fit and matrix_fits and data.shape == (len(out), out.shape[1] * bits // 8)):
        shapes = [list(each.shape) for each in (data, levels, group_scales, out)]
        raise InputError(
            f"the shapes are {shapes}, but must be data [rows, width * bits / 8], levels [2 ** bits] for 3 to 6 bits, "
            "group_scales [rows, groups], and out [rows, width] with a width that is a multiple of 8"
        )
    return bits


def reference(data: Tensor, levels: Tensor, group_scales: Tensor, out: Tensor) -> Tensor:
    """The first three arguments are the fields of `formats.low_bits.LowBits`. out: [rows, width] of INT8."""
    low, high = PLANES[_bits(data, levels, group_scales, out)]
    split = out.shape[1] * low // 8
    indices = unpack(data[:, :split], low, 1)
    if high:
        indices |= unpack(data[:, split:], high, 1) << low
    values = levels[indices.int()].view(*group_scales.shape, -1) * to_fp32(group_scales)[..., None]
    return out.copy_(values.round_().clamp_(-127, 127).flatten(1))


def launch(data: Tensor, levels: Tensor, group_scales: Tensor, out: Tensor) -> Tensor:
    bits = _bits(data, levels, group_scales, out)
    rows, width = out.shape
    tensors = data, levels, group_scales, out
    require(out.numel() > 0 and width % (RUN * group_scales.shape[1]) == 0, f"groups are not whole runs of {RUN}")
    require(data.shape[1] % 8 == 0 and data.data_ptr() % 8 == 0 and out.data_ptr() % 16 == 0, "rows are not aligned")
    require(all(each.is_contiguous() and each.device == data.device for each in tensors), "an operand is not dense")
    require((levels.dtype, out.dtype) == (torch.float32, torch.int8), "the levels are not FP32, or the codes not INT8")
    require(group_scales.dtype in (torch.float32, torch.float8_e4m3fn), "the scales are neither FP32 nor FP8")
    kernel(SOURCES[bits], "unpack_low_bits", data.device)(
        (ceil_div(rows, ROWS), ceil_div(width, RUN * THREADS)),
        THREADS,
        *(data, levels, group_scales, group_scales.itemsize, group_scales.shape[1], out, rows, width),
    )
    return out


def _case(name: str, rows: int, width: int, bits: int, group: int, scales: torch.dtype = torch.float8_e4m3fn) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        group_scales = (40 * make.factors(rows, width // group)).to(scales)
        out = torch.zeros(rows, width, dtype=torch.int8, device=make.device)
        return make.integers(rows, width * bits // 8), 2 * make.normal(1 << bits), group_scales, out

    return Case(name, arguments, large=rows > 1000)


unpack_low_bits = Op(
    "unpack_low_bits",
    "ComfyUI's values of three to six bits, as INT8 codes",
    reference,
    launch,
    {Variant(torch.uint8): tuple(SOURCES.values())},
    cases=(
        _case("gate and up", 20_480, 3840, 4, 16),
        *(_case(f"{bits} bits", 5, 4160, bits, 16) for bits in PLANES),
        _case("one FP32 scale a row", 3, 256, 4, 256, torch.float32),
    ),
    judged_by="bits",
    writes=3,
)
