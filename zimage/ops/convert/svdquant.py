"""Unpacks Nunchaku's four-bit matrix and its low-rank part into the rotated INT8 codes of their sum."""

import torch
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.errors import InputError
from zimage.formats.codec import encode_scaled
from zimage.formats.numbers import in_units
from zimage.formats.svdquant import FP4_GROUP, FP4_LEVELS, INT4_GROUP, INT4_LEVELS, RANK_MULTIPLE, SvdQuant
from zimage.formats.tensor import QuantizedTensor
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import TENSOR_CORE_SM, ceil_div
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import Variant

THREADS = 128
WARP_ROWS, WARP_COLUMNS = 16, 256
SOURCE = Source.of(
    "quant/svdquant.cu", oldest_sm=TENSOR_CORE_SM[torch.float16], THREADS=THREADS, RANK_MULTIPLE=RANK_MULTIPLE
)


def _check(matrix: SvdQuant, out: QuantizedTensor) -> None:
    if out.mode != "int8" or len(out.shape) != 2 or out.tensors["scale"].shape != (out.shape[0], 1):
        raise InputError(
            f"out is {list(out.shape)} in {out.mode}, but must be an int8 matrix with a scale for each row"
        )
    (rows, width), groups, rank = out.shape, matrix.group_scales.shape[-1], matrix.up.shape[-1]
    needed = [[rows, width // 2], [16], [rows, groups], [rows, 1], [width], [rows, rank], [width, rank]]
    if (shapes := [list(each.shape) for each in matrix]) != needed or not groups or width % groups:
        raise InputError(f"the shapes are {shapes}, but must be {needed}, with groups that divide the rows")


def reference(
    data: Tensor,
    levels: Tensor,
    group_scales: Tensor,
    row_factors: Tensor,
    column_factors: Tensor,
    up: Tensor,
    down: Tensor,
    out: QuantizedTensor,
) -> QuantizedTensor:
    """The others are the fields of `formats.svdquant.SvdQuant`. `out` has its rows' scales, and gets the codes."""
    matrix = SvdQuant(data, levels, group_scales, row_factors, column_factors, up, down)
    _check(matrix, out)
    out.data.copy_(in_units(matrix.rotated(), out.tensors["scale"]).round_().clamp_(-127, 127))
    return out


def launch(
    data: Tensor,
    levels: Tensor,
    group_scales: Tensor,
    row_factors: Tensor,
    column_factors: Tensor,
    up: Tensor,
    down: Tensor,
    out: QuantizedTensor,
) -> QuantizedTensor:
    matrix = SvdQuant(data, levels, group_scales, row_factors, column_factors, up, down)
    _check(matrix, out)
    (rows, width), groups, rank = out.shape, group_scales.shape[1], up.shape[1]
    tensors = *matrix, out.data, out.tensors["scale"]
    require(SOURCE.runs_on(card(data.device).sm), "the card has no tensor cores")
    require(rows > 0 and rows % WARP_ROWS == width % WARP_COLUMNS == 0, "the matrix is not whole tiles of 16 by 256")
    require(rank % RANK_MULTIPLE == width // groups % 16 == 0, "the rank or a group has an awkward size")
    require(all(each.is_contiguous() and each.device == data.device for each in tensors), "an operand is not dense")
    require(all(each.data_ptr() % 16 == 0 for each in tensors), "an operand is not aligned")
    in_fp32 = levels, row_factors, column_factors, out.tensors["scale"]
    require(
        all(each.dtype == torch.float32 for each in in_fp32), "the levels or a row's or column's factors are not FP32"
    )
    require(up.dtype == down.dtype == torch.float16, "the low-rank factors are not FP16")
    require(group_scales.dtype in (torch.bfloat16, torch.float8_e4m3fn), "the groups' scales are neither BF16 nor FP8")
    kernel(SOURCE, "unpack_svdquant", data.device)(
        (ceil_div(rows, THREADS // 32 * WARP_ROWS), width // WARP_COLUMNS),
        THREADS,
        *(*tensors, group_scales.itemsize, groups, rows, width, rank),
    )
    return out


def _in_float64(data: Tensor, *others: Tensor) -> Tensor:
    if data.dtype != torch.float64:  # torch has no such op to time, so this only gives the true values.
        raise NotImplementedError
    return SvdQuant(data.byte(), *others[:-1]).rotated()


def _case(name: str, rows: int, width: int, rank: int, is_fp4: bool = False, size: float = 0.01) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        levels = torch.tensor(FP4_LEVELS if is_fp4 else INT4_LEVELS, dtype=torch.float32, device=make.device)
        group_scales = make.factors(rows, width // (FP4_GROUP if is_fp4 else INT4_GROUP))
        group_scales = group_scales.to(torch.float8_e4m3fn if is_fp4 else torch.bfloat16)
        row_factors, column_factors = size * make.factors(rows, 1), make.factors(width)
        up, down = size * make.normal(rows, rank), make.normal(width, rank)
        row_factors[2], up[2] = 0, 0
        column_factors[3::101] *= 16
        matrix = SvdQuant(
            make.integers(rows, width // 2), levels, group_scales, row_factors, column_factors, up.half(), down.half()
        )
        codes, scales = encode_scaled(matrix.rotated(), "int8", [1])
        return *matrix, QuantizedTensor("int8", codes.shape, torch.float32, codes.zero_(), scales)

    return Case(name, arguments, large=rows > 1000)


unpack_svdquant = Op(
    "unpack_svdquant",
    "Nunchaku's four-bit matrix and its low-rank part, as rotated INT8 codes",
    reference,
    launch,
    {Variant(torch.uint8): (SOURCE,)},
    cases=(
        _case("gate, rank 32", 10_240, 3840, 32),
        _case("down in FP4, rank 128", 3840, 10_240, 128, is_fp4=True),
        _case("one tile", 16, 256, 32),
        _case("past a block, in FP4", 80, 768, 96, is_fp4=True),
        _case("large weights", 32, 512, 32, size=3000),
    ),
    in_torch=_in_float64,
    judged_by="codes",
    writes=7,
)
