"""`quantize` and `dequantize`, the two ops that `zimage.quant` is built on."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zimage.cuda.compiler import Source
from zimage.formats import codec
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.tensor import LARGEST_CODES, MODES, WRITTEN_BLOCKS, QuantizedTensor, bytes_shape
from zimage.ops.convert import scaled, transfer
from zimage.ops.convert.rows import launch_cpy
from zimage.ops.core.cases import HUGE, Case, OperandMaker, has_fp32_range, only_bf16
from zimage.ops.core.launching import dense_and_aligned, new_alarm
from zimage.ops.core.op import Cost, Op, bytes_moved_once
from zimage.ops.core.variants import FLOATS, TYPE_NAMES, Variant


def _launch_quantize(
    x: Tensor, mode: str, by: str | None = None, axis: int | None = None, group_size: int | None = None
) -> tuple[Tensor, ...]:
    axes = codec.scale_axes(x, mode, by, axis, group_size)
    if not x.numel():
        return codec.encode(x, mode, by, axis, group_size)
    if mode in BLOCK_FORMATS:
        data = x.new_empty(bytes_shape(x.shape, mode), dtype=torch.uint8)
        launch_cpy(x, QuantizedTensor(mode, x.shape, x.dtype, data))
        return (data,)
    grouped = codec.in_blocks(dense_and_aligned(x), group_size)
    alarm = new_alarm(x)
    if mode == "nvfp4":
        tensors: tuple[Tensor, ...] = scaled.quantize_nvfp4(grouped, alarm)
    else:
        scale_shape = [1 if index in axes else size for index, size in enumerate(grouped.shape)]
        codes, scales = scaled.quantize(grouped, mode, scale_shape, alarm)
        tensors = codes.view(x.shape), scales
    transfer.raise_if_refused(alarm, x, mode)
    return tensors


def _launch_dequantize(q: QuantizedTensor) -> Tensor:
    return transfer.data_of(launch_cpy(q, q.data.new_empty(q.shape, dtype=q.dtype)))


def _quantize_cost(result: tuple[Tensor, ...], x: Tensor, mode: str, *_: object) -> Cost:
    """Where a scale depends on far-apart values, x is read twice."""
    once = mode in BLOCK_FORMATS
    if mode in LARGEST_CODES:
        once = scaled.in_one_pass(scaled.channels_of(codec.as_scaled(*result).shape, result[1].shape))
    return Cost(bytes_moved_once(result, x).bytes + (0 if once else x.nbytes))


def _ties(make: OperandMaker) -> Tensor:
    """Returns multiples of 1/4, with peaks that make the scale a power of two. Many of them round to a tie."""
    peaks = {"int8": 127, "fp8": 448, "q8_0": 127, "iq4_nl": 127, "q4_0": 8, "q5_0": 16, "q4_1": 15, "q5_1": 31}
    peak = peaks.get(make.other, 6)
    x = (make.normal(32, 64) * peak).round().clamp(-4 * peak, 4 * peak) / 4
    x[:, ::16] = peak
    x[16:, 1::16] = 0
    x[16:] = x[16:].abs()
    x[0, 0] *= 448 if make.other == "nvfp4" else 1
    return x.to(make.dtype)


def _sizes(make: OperandMaker) -> Tensor:
    """Returns rows of noise at many sizes, zeros of both signs, a constant, and equal peaks of both signs."""
    x = make.normal(65, 96) * torch.logspace(-6, 3, 65, device=make.device)[:, None]
    x[0] = 0
    x[1] = -3
    x[2, 0] = 1
    x[2, 1] = -1
    x[3] = -0.0
    return x.to(make.dtype)


def _largest(make: OperandMaker) -> Tensor:
    return make.values(*[1, -1, 0.3, 1e-3] * 8) * torch.finfo(make.dtype).max


def _is_scaled(variant: Variant) -> bool:
    return variant.other in LARGEST_CODES


def _holds_largest(variant: Variant) -> bool:
    """Returns whether the format can store the type's largest value. Most of GGUF's have scales in FP16, and cannot."""
    return variant.dtype == torch.float16 or variant.other in (*LARGEST_CODES, "nvfp4", "mxfp4")


def _case(name: str, x: Callable[[OperandMaker], Tensor], **options: Any) -> Case:
    scaling = [options.pop(key, None) for key in ("by", "axis", "group_size")]
    if scaling != [None] * 3:
        options.setdefault("only", _is_scaled)
    return Case(name, lambda make: (x(make), make.other, *scaling), **options)


def _bulk(make: OperandMaker) -> Tensor:
    return make.noise(*make.bulk)


def _has_separate_scales(variant: Variant) -> bool:
    return variant.other not in BLOCK_FORMATS


GOOD_INPUTS = (
    _case("ties", _ties),
    _case("many sizes", _sizes),
    _case("strided", lambda make: make.noise(160, 7, 3).permute(2, 1, 0)),
    _case("unaligned", lambda make: make.noise(4129)[1:]),
    _case("zeros", lambda make: make.noise(2, 32).abs() * 0),
    _case("tiny", lambda make: make.noise(3, 64, size=1e-30), only=has_fp32_range),
    _case(
        "subnormal",
        lambda make: make.noise(3, 64, size=1e-39),
        only=lambda v: has_fp32_range(v) and _has_separate_scales(v),
    ),
    _case("largest", _largest, only=_holds_largest),
    _case("empty", lambda make: make.noise(0, 32)),
    _case("odd rows", lambda make: make.rows(7, 333), only=_is_scaled),
    _case("long rows", lambda make: make.rows(2, 40_000), only=_is_scaled),
    _case("by tensor", lambda make: make.rows(9, 1000), by="tensor"),
    _case("by tensor, odd", lambda make: make.rows(9, 1001), by="tensor"),
    _case("by column", lambda make: make.rows(300, 72).T.contiguous().T, axis=-1),
    _case("by the middle axis", lambda make: make.rows(3, 5, 24), axis=1),
    _case("by an odd axis", lambda make: make.rows(3, 5, 7), axis=2),
    _case("groups of 32", _sizes, group_size=32),
    _case("groups of 24", _sizes, group_size=24),
    _case("groups of 3", _sizes, group_size=3),
    _case("bulk", _bulk, large=True),
    _case("bulk, by tensor", _bulk, by="tensor", large=True),
    _case("bulk, by column", _bulk, axis=1, large=True),
    _case("bulk, groups of 64", _bulk, group_size=64, large=True),
    _case("past 2^31", lambda make: make.noise(*HUGE), huge=True, only=only_bf16("int8", "nvfp4")),
    _case("past 2^31, by column", lambda make: make.noise(*HUGE), axis=1, huge=True, only=only_bf16("fp8")),
)


def _quantize_sources(dtype: torch.dtype, mode: str) -> tuple[Source, ...]:
    return (transfer.source(TYPE_NAMES[dtype], mode),) if mode in WRITTEN_BLOCKS else scaled.sources(dtype, mode)


def _dequantize_sources(dtype: torch.dtype, mode: str) -> tuple[Source, ...]:
    return (transfer.source(mode, TYPE_NAMES[dtype]),) if mode in BLOCK_FORMATS else scaled.sources(dtype, mode)


quantize = Op(
    "quantize",
    "the data and scales that `zimage.quant.quantize_tensor` wraps",
    codec.encode,
    _launch_quantize,
    {Variant(dtype, mode): _quantize_sources(dtype, mode) for mode in MODES for dtype in FLOATS},
    (
        *GOOD_INPUTS,
        _case("NaN", lambda make: make.values(*[1] * 63, math.nan), raises="1 of .* NaN or infinite"),
        _case("infinity", lambda make: make.values(-math.inf, *[1] * 63), raises="NaN or infinite"),
        _case("NaN, by tensor", lambda make: make.values(1, math.nan, 1), by="tensor", raises="NaN or infinite"),
        _case("too large", _largest, only=lambda variant: not _holds_largest(variant), raises="65504"),
        _case("no whole blocks", lambda make: make.noise(2, 40), only=lambda v: not _is_scaled(v), raises="blocks of"),
    ),
    judged_by="bits",
    cost=_quantize_cost,
)


def _round_trip(case: Case) -> Case:
    def arguments(make: OperandMaker) -> tuple[QuantizedTensor]:
        x, *options = case.arguments(make)
        return (QuantizedTensor(make.other, x.shape, x.dtype, *quantize(x, *options)),)

    return Case(
        case.name,
        arguments,
        case.large,
        case.huge,
        lambda variant: _has_separate_scales(variant) and case.only(variant),
    )


def _any_bytes(
    name: str, shape: Callable[[OperandMaker], tuple[int, ...]], margin: int = 0, large: bool = False
) -> Case:
    return Case(
        name,
        lambda make: (make.stored(*shape(make), margin=margin),),
        large,
        only=lambda v: not _has_separate_scales(v),
    )


dequantize = Op(
    "dequantize",
    "the values of a `QuantizedTensor`, as from `zimage.quant.dequantize_tensor`",
    codec.decode,
    _launch_dequantize,
    {
        Variant(dtype, mode): _dequantize_sources(dtype, mode)
        for mode in (*LARGEST_CODES, "nvfp4", *BLOCK_FORMATS)
        for dtype in FLOATS
    },
    (
        *map(_round_trip, GOOD_INPUTS),
        _any_bytes("any bytes", lambda _: (51, 768)),
        _any_bytes("any bytes, strided", lambda _: (3, 2, 256), margin=1),
        _any_bytes("no bytes", lambda _: (0, 256)),
        _any_bytes("bulk", lambda make: make.bulk, large=True),
    ),
    judged_by="bits",
)
