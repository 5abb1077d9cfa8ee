"""get_rows, set_rows and cpy, between float types and block formats."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zimage.errors import InputError
from zimage.formats import codec
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.numbers import has_values
from zimage.formats.tensor import WRITTEN_BLOCKS, QuantizedTensor
from zimage.ops.convert import scaled
from zimage.ops.convert.transfer import INDEX_CHECK, Side, check_range, data_of, format_of, source, transfer
from zimage.ops.core.cases import HUGE, Case, OperandMaker, only_bf16
from zimage.ops.core.launching import has_aligned_rows
from zimage.ops.core.op import Cost, Op, require
from zimage.ops.core.operands import Operand
from zimage.ops.core.variants import FLOATS, TYPE_NAMES, TYPES, Variant
from zimage.ops.elementwise import pointwise

FLOAT_NAMES = tuple(TYPE_NAMES[dtype] for dtype in FLOATS)


def _check_format(x: Operand) -> None:
    if isinstance(x, QuantizedTensor) and x.mode not in BLOCK_FORMATS:
        raise InputError(f"{x.mode} is not a block format; use quantize_tensor and dequantize_tensor for it")


def _check_table(table: Operand, indices: Tensor) -> None:
    _check_format(table)
    if indices.dtype not in (torch.int32, torch.int64):
        raise InputError(f"the indices are {indices.dtype}; convert them to torch.int32 or torch.int64")
    least_axes = 2 if isinstance(table, QuantizedTensor) else 1  # Blocks run along the last axis.
    if len(table.shape) < least_axes:
        raise InputError(f"a tensor of shape {list(table.shape)} has no rows to index; give it one more axis")


def _check_range(table: Operand, indices: Tensor) -> None:
    if indices.numel() and has_values(indices):
        check_range(indices, table.shape[0])


def _check_shape(x: Operand, needed: torch.Size) -> None:
    if x.shape != needed:
        raise InputError(f"the source is {list(x.shape)}, but {list(needed)} is needed here; reshape it")


def _converted(x: Operand, like: Operand) -> Tensor:
    """Returns the data of x in the type or format of `like`."""
    if isinstance(x, QuantizedTensor):
        if isinstance(like, QuantizedTensor) and like.mode == x.mode:
            return x.data
        x = codec.decode(replace(x, dtype=like.dtype if isinstance(like, Tensor) else torch.float32))
        assert isinstance(x, Tensor)
    if isinstance(like, Tensor):
        return x.to(like.dtype)
    return codec.encode(x, like.mode)[0].view(*x.shape[:-1], like.data.shape[-1])


def _as_matrix(x: Tensor, outer_axes: int) -> Tensor:
    """Flattens the first `outer_axes` axes into rows, and the others into dense columns. It copies only if it must."""
    rows = x.reshape(math.prod(x.shape[:outer_axes]), math.prod(x.shape[outer_axes:]))
    return rows if rows.stride(1) == 1 else rows.clone(memory_format=torch.contiguous_format)


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _safe_from(x: Tensor, destination: Tensor) -> Tensor:
    """Returns x, or a copy if writing to the destination could change it."""
    return x.clone() if has_values(x) and _shares_memory(x, destination) else x


def _require_distinct(destination: Tensor) -> None:
    repeats = any(size > 1 and not stride for size, stride in zip(destination.shape, destination.stride(), strict=True))
    require(not repeats or not destination.numel(), "the destination is a broadcast view")


def _get_rows(source: Operand, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    _check_table(source, indices)
    _check_range(source, indices)
    shape = indices.shape + source.shape[1:]
    data = data_of(source)
    rows = data.index_select(0, indices.flatten().to(data.device)).view(indices.shape + data.shape[1:])
    if isinstance(source, Tensor):
        return rows.to(dtype or source.dtype)
    return codec.decode(replace(source, shape=shape, dtype=dtype or source.dtype, data=rows))


def _launch_get_rows(source: Operand, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    _check_table(source, indices)
    out = data_of(source).new_empty(indices.shape + source.shape[1:], dtype=dtype or source.dtype)
    picked = indices.flatten().contiguous().to(source.device)
    transfer(
        Side(format_of(source), _as_matrix(data_of(source), 1), picked),
        Side(format_of(out), _as_matrix(out, indices.ndim)),
    )
    return out


def _set_rows(destination: Operand, indices: Tensor, source: Tensor) -> Operand:
    _check_table(destination, indices)
    _check_shape(source, indices.shape + destination.shape[1:])
    _check_range(destination, indices)
    data = data_of(destination)
    rows = _converted(_safe_from(source, data), destination).reshape(indices.numel(), *data.shape[1:])
    data.index_copy_(0, indices.flatten().to(data.device, torch.int64), rows)
    return destination


def _launch_set_rows(destination: Operand, indices: Tensor, source: Tensor) -> Operand:
    _check_table(destination, indices)
    _check_shape(source, indices.shape + destination.shape[1:])
    data = data_of(destination)
    _require_distinct(data)
    rows = _as_matrix(data, 1)
    places = indices.flatten().contiguous().to(data.device)
    require(_shares_memory(rows, data), "the destination's rows are not dense")
    origin = Side(format_of(source), _as_matrix(_safe_from(source, data), indices.ndim))
    transfer(origin, Side(format_of(destination), rows, places))
    return destination


def _cpy(source: Operand, destination: Operand) -> Operand:
    _check_format(destination)
    _check_shape(source, destination.shape)
    data = data_of(destination)
    data.copy_(_safe_from(_converted(source, destination), data))
    return destination


def launch_cpy(source: Operand, destination: Operand) -> Operand:
    _check_format(destination)
    _check_shape(source, destination.shape)
    to = format_of(destination)
    data = data_of(destination)
    _require_distinct(data)
    to_blocks = to in BLOCK_FORMATS
    if isinstance(source, QuantizedTensor) and source.scale is not None:  # It is INT8, FP8 or NVFP4.
        if not to_blocks and data.is_contiguous() and data.data_ptr() % 16 == 0:
            return scaled.dequantize(source, data)
        return _copy_through_floats(source, destination)
    origin = format_of(source)
    from_blocks = origin in BLOCK_FORMATS
    if not from_blocks and not to_blocks:
        return pointwise.apply(pointwise.COPY, _safe_from(data_of(source), data), out=data)
    if origin == to:
        return _cpy(source, destination)
    rows = _as_matrix(data, -1)
    in_place = _shares_memory(rows, data)
    # The kernel expands blocks only into aligned rows of floats.
    can_expand = not to_blocks and in_place and has_aligned_rows(rows)
    if from_blocks and not can_expand and data.numel():
        return _copy_through_floats(source, destination)
    transfer(Side(origin, _as_matrix(data_of(source), -1)), Side(to, rows))
    if not in_place:
        data.copy_(rows.view(data.shape))
    return destination


def _copy_through_floats(source: Operand, destination: Operand) -> Operand:
    dtype = destination.dtype if isinstance(destination, Tensor) else torch.float32
    floats = launch_cpy(source, data_of(source).new_empty(source.shape, dtype=dtype))
    return launch_cpy(floats, destination)


def _is_writable(variant: Variant) -> bool:
    return variant.other in FLOAT_NAMES + WRITTEN_BLOCKS


def _is_float(variant: Variant) -> bool:
    return variant.other in FLOAT_NAMES


def _is_written_block(variant: Variant) -> bool:
    return variant.other in WRITTEN_BLOCKS


def _block_values(make: OperandMaker) -> int:
    return BLOCK_FORMATS[make.other].values if make.other in BLOCK_FORMATS else 8


def _ids(make: OperandMaker, *indices: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(indices, dtype=dtype, device=make.device)


def _get_case(name: str, operands: Callable[[OperandMaker], tuple[Operand, Tensor]], **options: Any) -> Case:
    return Case(name, lambda make: (*operands(make), make.dtype), **options)


def _set_case(
    name: str,
    shape: Callable[[OperandMaker], tuple[int, ...]],
    indices: Callable[[OperandMaker], Tensor],
    **options: Any,
) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        places = indices(make)
        margin = 0 if options.get("large") or options.get("huge") or len(shape(make)) > 2 else 1
        return make.stored(*shape(make), margin=margin), places, make.noise(*places.shape, *shape(make)[1:])

    return Case(name, arguments, **options)


def _get_rows_in_torch(source: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return source.index_select(0, indices).to(dtype)


def _set_rows_in_torch(destination: Tensor, indices: Tensor, source: Tensor) -> Tensor:
    return destination.index_copy_(0, indices, source.to(destination.dtype))


def _cost_of_rows(table: Operand, indices: Tensor, rows: Tensor) -> Cost:
    return Cost(table.nbytes // table.shape[0] * indices.numel() + indices.nbytes + rows.nbytes)


get_rows = Op(
    "get_rows",
    "source[indices], in `dtype`",
    _get_rows,
    _launch_get_rows,
    {
        Variant(dtype, kind): (source(kind, TYPE_NAMES[dtype]), INDEX_CHECK)
        for kind in (*FLOAT_NAMES, *BLOCK_FORMATS)
        for dtype in FLOATS
    },
    (
        _get_case(
            "repeats, I32",
            lambda make: (make.stored(9, 37 * _block_values(make)), _ids(make, 8, 0, 3, 3, dtype=torch.int32)),
        ),
        _get_case(
            "strided, more axes",
            lambda make: (make.stored(9, 2, _block_values(make), margin=1), make.permutation(9).view(3, 3).T),
        ),
        _get_case(
            "rows with margins", lambda make: (make.stored(70, 3 * _block_values(make), margin=1), make.permutation(70))
        ),
        _get_case("odd rows", lambda make: (make.stored(9, 1001), make.permutation(9)), only=_is_float),
        _get_case("no indices", lambda make: (make.stored(9, _block_values(make)), _ids(make))),
        _get_case(
            "past the end",
            lambda make: (make.stored(9, _block_values(make)), _ids(make, 1, 9)),
            raises="index 9 is out of range",
        ),
        _get_case(
            "far before",
            lambda make: (make.stored(9, _block_values(make)), _ids(make, -(1 << 40))),
            raises="out of range for 9",
        ),
        _get_case("bulk", lambda make: (make.stored(*make.bulk), make.permutation(make.bulk[0])), large=True),
        _get_case(
            "past 2^31",
            lambda make: (make.stored(*HUGE), make.permutation(HUGE[0]).int()),
            huge=True,
            only=only_bf16("f16", "q8_0"),
        ),
    ),
    _get_rows_in_torch,
    judged_by="bits",
    cost=lambda rows, source, indices, _: _cost_of_rows(source, indices, rows),
)

set_rows = Op(
    "set_rows",
    "destination[indices] = source, for indices with no repeats",
    _set_rows,
    _launch_set_rows,
    {
        Variant(dtype, to): (source(TYPE_NAMES[dtype], to), INDEX_CHECK)
        for to in (*FLOAT_NAMES, *WRITTEN_BLOCKS)
        for dtype in FLOATS
    },
    (
        _set_case(
            "long rows, I32",
            lambda make: (9, 37 * _block_values(make)),
            lambda make: _ids(make, 8, 0, 3, dtype=torch.int32),
        ),
        _set_case(
            "short rows", lambda make: (90, _block_values(make)), lambda make: make.permutation(90)[:70].view(7, 10)
        ),
        _set_case("aligned, more axes", lambda make: (5, 2, 512), lambda make: _ids(make, 4, 1)),
        _set_case("odd rows", lambda make: (9, 1001), lambda make: _ids(make, 4, 1), only=_is_float),
        _set_case("no indices", lambda make: (9, _block_values(make)), _ids),
        _set_case(
            "past the end",
            lambda make: (9, _block_values(make)),
            lambda make: _ids(make, 1, 9),
            raises="index 9 is out of range",
        ),
        _set_case(
            "before",
            lambda make: (9, _block_values(make)),
            lambda make: _ids(make, 1, -1, dtype=torch.int32),
            raises="index -1",
        ),
        _set_case("bulk", lambda make: make.bulk, lambda make: make.permutation(make.bulk[0]), large=True),
        _set_case(
            "past 2^31",
            lambda make: HUGE,
            lambda make: make.permutation(HUGE[0]),
            huge=True,
            only=only_bf16("f16", "q4_0"),
        ),
    ),
    _set_rows_in_torch,
    judged_by="bits",
    cost=lambda _, *arguments: _cost_of_rows(*arguments),
    writes=0,
)


def _cpy_sources(dtype: torch.dtype, other: str) -> tuple[pointwise.Source, ...]:
    if other in FLOAT_NAMES:
        return (pointwise.source(pointwise.COPY, 1, dtype, TYPES[other]),)
    reading = source(other, TYPE_NAMES[dtype])
    return (reading, source(TYPE_NAMES[dtype], other)) if other in WRITTEN_BLOCKS else (reading,)


def _overlapping(make: OperandMaker) -> tuple[Tensor, Tensor]:
    x = make.noise(100_000)
    return x[:-8], x[8:]


def _from_mode(mode: str, make: OperandMaker) -> tuple[Operand, Operand]:
    x = make.noise(3, 64)
    return QuantizedTensor(mode, x.shape, x.dtype, *codec.encode(x, mode)), make.stored(3, 64, margin=1)


def _not_finite(make: OperandMaker) -> tuple[Operand, Operand]:
    return make.values(*[1] * 63, math.nan), make.stored(64)


cpy = Op(
    "cpy",
    "copies source into a destination of the same shape, converting its type or format",
    _cpy,
    launch_cpy,
    {Variant(dtype, other): _cpy_sources(dtype, other) for other in (*FLOAT_NAMES, *BLOCK_FORMATS) for dtype in FLOATS},
    (
        Case(
            "to",
            lambda make: (make.rows(5, 37 * _block_values(make)), make.stored(5, 37 * _block_values(make))),
            only=_is_writable,
        ),
        Case(
            "to, strided",
            lambda make: (make.noise(96, 5, 3).permute(2, 1, 0), make.stored(3, 5, 96, margin=1)),
            only=_is_writable,
        ),
        Case("from", lambda make: (make.stored(5, 37 * _block_values(make)), make.noise(5, 37 * _block_values(make)))),
        Case("from, strided", lambda make: (make.stored(5, 256, margin=1), make.rows(5, 256, strided=True))),
        Case("from, transposed", lambda make: (make.stored(5, 256), make.noise(256, 5).T)),
        Case("with a tail", lambda make: (make.noise(1003, size=3e4), make.stored(1003)), only=_is_float),
        Case("overlapping", _overlapping, only=lambda variant: variant.other == TYPE_NAMES[variant.dtype]),
        *(Case(f"from {mode}", functools.partial(_from_mode, mode), only=_is_writable) for mode in ("q8_0", "nvfp4")),
        Case("empty", lambda make: (make.stored(0, 256), make.noise(0, 256))),
        Case("NaN", _not_finite, only=_is_written_block, raises="NaN or infinite"),
        Case("bulk, to", lambda make: (make.noise(*make.bulk), make.stored(*make.bulk)), large=True, only=_is_writable),
        Case(
            "bulk, from",
            lambda make: (make.stored(*make.bulk), make.noise(*make.bulk)),
            large=True,
            only=lambda v: not _is_float(v),
        ),
        Case(
            "past 2^31", lambda make: (make.noise(*HUGE), make.stored(*HUGE)), huge=True, only=only_bf16("f16", "q4_0")
        ),
    ),
    lambda source, destination: destination.copy_(source),
    judged_by="bits",
    writes=1,
)
