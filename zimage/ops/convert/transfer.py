"""Launches expand.cu, compress.cu and copy_rows.cu, which copy rows from one type or block format to another."""

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.errors import InputError, KernelError
from zimage.formats import codec
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.tensor import WRITTEN_BLOCKS, bytes_shape
from zimage.ops.core.launching import (
    Divisor,
    address,
    ceil_div,
    dense_and_aligned,
    divisor,
    has_aligned_rows,
    new_alarm,
)
from zimage.ops.core.op import require
from zimage.ops.core.operands import Operand
from zimage.ops.core.variants import FLOATS, TYPE_NAMES

THREADS = 128
COPY_ITERATIONS = 2
EXPAND_ITERATIONS = 4
SHORT_SPAN = 256


class Indices(ctypes.Structure):
    _fields_ = [("values", ctypes.c_void_p), ("wide", ctypes.c_int)]


class Rows(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("stride", ctypes.c_int64), ("indices", Indices)]


class Transfer(ctypes.Structure):
    _fields_ = [
        ("source", Rows),
        ("destination", Rows),
        ("rows", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("limit", ctypes.c_int64),
        ("alarm", ctypes.c_void_p),
    ]


INDEX_CHECK = Source.of("quant/indices.cu", Indices)


def _indices(tensor: Tensor | None) -> Indices:
    return Indices(address(tensor), tensor is not None and tensor.dtype == torch.int64)


class Side(NamedTuple):
    """The source or the destination of a transfer."""

    format: str
    """The name of a float type or of a block format."""
    data: Tensor
    """[rows, values] for floats, or [rows, bytes] for blocks. Each row is dense."""
    indices: Tensor | None = None
    """The rows that are read or written. None stands for all of them, in order."""

    @property
    def rows(self) -> Rows:
        return Rows(self.data.data_ptr(), self.data.stride(0) * self.data.itemsize, _indices(self.indices))


@functools.cache
def source(origin: str, to: str) -> Source:
    variant = functools.partial(Source.of, ELEMENT=origin, RESULT=to, THREADS=THREADS)
    if to in BLOCK_FORMATS:
        return variant("quant/compress.cu", Transfer, Divisor)
    if origin in BLOCK_FORMATS:
        return variant("quant/expand.cu", Transfer, Divisor, ITERATIONS=EXPAND_ITERATIONS, SHORT_SPAN=SHORT_SPAN)
    return variant("quant/copy_rows.cu", Transfer, Divisor, ITERATIONS=COPY_ITERATIONS)


def data_of(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else x.data


def format_of(x: Operand) -> str:
    if isinstance(x, Tensor):
        require(x.dtype in FLOATS, f"there is no kernel for {x.dtype}")
        return TYPE_NAMES[x.dtype]
    require(x.mode in BLOCK_FORMATS and x.data.dtype == torch.uint8, "the tensor is not in a block format")
    require(x.data.shape == bytes_shape(x.shape, x.mode), "the shapes differ")
    return x.mode


def check_range(indices: Tensor, rows: int) -> None:
    least, most = map(int, indices.aminmax())
    if least < 0 or most >= rows:
        raise InputError(f"index {least if least < 0 else most} is out of range for {rows} rows; nothing was written")


def raise_if_refused(alarm: Tensor | None, x: Tensor, mode: str) -> None:
    """Waits for a quantising kernel. If it refused x, the reference is run to raise the error that says why."""
    if alarm is not None and alarm.item():
        codec.encode(x, mode)
        raise KernelError(f"the {mode} kernel refused a tensor that its reference takes")


def transfer(origin: Side, target: Side) -> None:
    """At least one side is of floats, and at most one has indices. Floats that come from blocks have aligned rows."""
    indices = origin.indices if origin.indices is not None else target.indices
    tensors = [origin.data, target.data] if indices is None else [origin.data, target.data, indices]
    require(all(tensor.device == origin.data.device for tensor in tensors), "the operands' devices differ")
    require(target.format in WRITTEN_BLOCKS or target.format not in BLOCK_FORMATS, f"{target.format} can only be read")
    for side in (origin, target):
        unit = BLOCK_FORMATS[side.format].alignment if side.format in BLOCK_FORMATS else 1
        require(side.data.data_ptr() % unit == side.data.stride(0) % unit == 0, "the blocks are not aligned")
    if target.format in BLOCK_FORMATS:
        origin = origin._replace(data=dense_and_aligned(origin.data))
    if indices is None and origin.data.is_contiguous() and target.data.is_contiguous():  # They count as one long row.
        origin, target = (side._replace(data=side.data.view(1, -1)) for side in (origin, target))
    rows = len(origin.data if origin.indices is None else origin.indices)
    width = (origin if target.format in BLOCK_FORMATS else target).data.shape[1]
    if not rows:
        return

    alarm = new_alarm(origin.data) if indices is not None or target.format in BLOCK_FORMATS else None
    table_rows = 0
    alarm_on_host = None
    if indices is not None:
        table_rows = len(origin.data if origin.indices is not None else target.data)
        kernel(INDEX_CHECK, "check_indices", origin.data.device)(
            ceil_div(rows, THREADS), THREADS, _indices(indices), rows, table_rows, alarm
        )
        if alarm is not None:  # The copy is queued before the transfer, so the host need not wait for that to end.
            alarm_on_host = alarm.to("cpu", non_blocking=True, copy=True)
            copied = torch.cuda.current_stream(alarm.device).record_event()
    if width and (indices is None or table_rows):
        _launch(origin, target, Transfer(origin.rows, target.rows, rows, width, table_rows, address(alarm)))
    if indices is not None and alarm_on_host is not None:
        copied.synchronize()
        if alarm_on_host.item():
            check_range(indices, table_rows)
    if target.format in BLOCK_FORMATS:
        raise_if_refused(alarm, origin.data, target.format)


def _launch(origin: Side, target: Side, work: Transfer) -> None:
    variant = source(origin.format, target.format)
    device = origin.data.device
    run = 16 // target.data.itemsize
    if target.format in BLOCK_FORMATS:
        row_bytes = divisor(target.data.shape[1], work.rows * target.data.shape[1] - 1)
        kernel(variant, "compress", device)(ceil_div(work.rows * work.width, 32 * THREADS), THREADS, work, row_bytes)
    elif origin.format in BLOCK_FORMATS:
        long_span = 32 * EXPAND_ITERATIONS * run
        entry, span = ("expand_long", long_span) if work.width >= long_span else ("expand_short", SHORT_SPAN)
        row_spans = ceil_div(work.width, span)
        blocks = ceil_div(work.rows * row_spans * span, THREADS * EXPAND_ITERATIONS * run)
        end = origin.data[-1].data_ptr() + origin.data.shape[1]
        kernel(variant, entry, device)(blocks, THREADS, work, divisor(row_spans, blocks * THREADS), end)
    else:
        if not (has_aligned_rows(origin.data, run) and has_aligned_rows(target.data, run)):
            run = 1
        row_threads = ceil_div(work.width, run * COPY_ITERATIONS)
        blocks = ceil_div(work.rows * row_threads, THREADS)
        kernel(variant, "copy_runs" if run > 1 else "copy_values", device)(
            blocks, THREADS, work, divisor(row_threads, blocks * THREADS)
        )
