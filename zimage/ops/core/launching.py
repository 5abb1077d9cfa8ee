"""Checks and helpers for the functions that launch kernels."""

import ctypes
import heapq
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from zimage.cuda.card import SHARED_KIB, card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import BOX_ROW_BYTES
from zimage.ops.core.op import require
from zimage.ops.core.policy import current_policy
from zimage.ops.core.variants import FLOATS, TYPE_NAMES, Variant

HALF_TYPES = (torch.bfloat16, torch.float16)
# For each type, the oldest architecture whose tensor cores take it.
TENSOR_CORE_SM = {torch.float16: 75, torch.int8: 75, torch.uint8: 75, torch.bfloat16: 80, torch.float8_e4m3fn: 89}
SM75_SHARED_BYTES = SHARED_KIB[75] << 10
# The number of blocks in a Hopper cluster, which share their loads.
CLUSTER = 2


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def makespan(durations: Iterable[float], workers: int) -> float:
    """Returns when the last block ends, if each goes to the worker that is free first."""
    ends = [0.0] * workers
    for duration in durations:
        heapq.heapreplace(ends, ends[0] + duration)
    return max(ends)


def on_hopper(device: torch.device) -> bool:
    return card(device).sm == 90 and current_policy().hopper


def multiprocessors(device: torch.device) -> int:
    """Returns the number of multiprocessors that a launch is planned for."""
    count = card(device).multiprocessors
    return min(count, current_policy().multiprocessors or count)


def float_sources(file: str, **macros: Any) -> dict[Variant, tuple[Source, ...]]:
    """Returns the variants of a kernel that is generic in its element type."""
    return {Variant(dtype): (Source.of(file, ELEMENT=TYPE_NAMES[dtype], **macros),) for dtype in FLOATS}


def hopper_source(file: str, *structs: type[ctypes.Structure], **macros: Any) -> Source:
    defaults: dict[str, Any] = {"CLUSTER": CLUSTER, "BOX_ROW_BYTES": BOX_ROW_BYTES}
    return Source.of(file, *structs, hopper_only=True, **(defaults | macros))


def whole_clusters(device: torch.device) -> int:
    """Returns the number of blocks of a persistent Hopper kernel: one for each multiprocessor, in whole clusters."""
    return multiprocessors(device) // CLUSTER * CLUSTER


def half_sources(file: str, *structs: type[ctypes.Structure], **macros: Any) -> dict[Variant, tuple[Source, ...]]:
    """Returns the variants of a Hopper kernel for the two 16-bit types."""
    variants: dict[Variant, tuple[Source, ...]] = {Variant(dtype): () for dtype in FLOATS}
    for dtype in HALF_TYPES:
        variants[Variant(dtype)] = (hopper_source(file, *structs, OPERAND=TYPE_NAMES[dtype], **macros),)
    return variants


def has_aligned_rows(tensor: Tensor, run: int = 8) -> bool:
    """Returns whether its rows are dense and 16-byte aligned, with a width and strides that are multiples of `run`."""
    *outer_strides, inner_stride = tensor.stride()
    step = math.gcd(*outer_strides, tensor.shape[-1])
    is_aligned = tensor.data_ptr() % 16 == 0 and step * tensor.itemsize % 16 == 0
    return inner_stride == 1 and step % run == 0 and is_aligned


def require_rows(like: Tensor, *tensors: Tensor | None, dtype: torch.dtype | None = None, dense: bool = False) -> None:
    """Requires tensors on the device of `like`, of its type or `dtype`, with aligned rows of a multiple of 8 values."""
    dtype, device = dtype or like.dtype, like.device
    for tensor in tensors:
        if tensor is not None:
            require(tensor.dtype == dtype and tensor.device == device, "the operands' types differ")
            require(tensor.numel() > 0, "an operand is empty")
            require(has_aligned_rows(tensor), "rows are not aligned multiples of 8 values")
            require(not dense or tensor.is_contiguous(), "an operand is not contiguous")


def threads_for_row(dim: int, values_per_thread: int) -> int:
    """Returns the size of a block that keeps one row in its registers: see row.cuh."""
    warps = ceil_div(dim, 32 * values_per_thread)
    require(warps <= 32, "a row does not fit in one block's registers")
    return 32 * warps


def dense_and_aligned(tensor: Tensor) -> Tensor:
    ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if ready else tensor.clone(memory_format=torch.contiguous_format)


class Divisor(ctypes.Structure):
    """Lets a kernel divide with one multiplication: see indexing.cuh."""

    _fields_ = [("divisor", ctypes.c_int64), ("magic", ctypes.c_uint64)]


def divisor(size: int, largest_dividend: int) -> Divisor:
    require(largest_dividend < size or largest_dividend * size < 1 << 63, "the tensor is too large to index")
    return Divisor(size, ((1 << 64) - 1) // size)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def new_alarm(like: Tensor) -> Tensor | None:
    """Returns the flag that a kernel sets for bad input, or None in a graph, which cannot read it. See codes.cuh."""
    return None if torch.cuda.is_current_stream_capturing() else like.new_zeros((), dtype=torch.int32)
