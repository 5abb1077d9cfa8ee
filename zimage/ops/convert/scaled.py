"""Launches scaled.cu and nvfp4.cu: INT8, FP8 and NVFP4, which keep their scales in a separate tensor."""

import ctypes
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.formats.codec import as_scaled
from zimage.formats.numbers import E2M1, E4M3_MAX, exact_quotient
from zimage.formats.tensor import CODE_TYPES, LARGEST_CODES, NVFP4_BLOCK, QuantizedTensor, count_blocks
from zimage.ops.core.launching import Divisor, ceil_div, dense_and_aligned, divisor
from zimage.ops.core.op import require
from zimage.ops.core.variants import TYPE_NAMES

THREADS = 128
ITERATIONS = 4
SPREADS = ("SHARED", "COLUMNS", "RAGGED")
LONGEST_RUN = 8 * ITERATIONS * 1024


class Channels(ctypes.Structure):
    _fields_ = [("values", ctypes.c_int64), ("inner", Divisor), ("count", Divisor)]

    @property
    def spread(self) -> str:
        """Says how neighbouring values fall into channels: see `Spread` in scaled.cu."""
        if self.inner.divisor % 8 == 0:
            return "SHARED"
        if self.inner.divisor == 1 and self.count.divisor % 8 == 0:
            return "COLUMNS"
        return "RAGGED"

    def blocks(self, run: int) -> int:
        return ceil_div(self.values, THREADS * ITERATIONS * (1 if self.spread == "RAGGED" else run))


@functools.cache
def source(dtype: torch.dtype, mode: str, spread: str = "SHARED") -> Source:
    if mode == "nvfp4":
        return Source.of("quant/nvfp4.cu", ELEMENT=TYPE_NAMES[dtype], THREADS=THREADS, ITERATIONS=ITERATIONS)
    return Source.of(
        "quant/scaled.cu", Channels, ELEMENT=TYPE_NAMES[dtype], CODE=mode, SPREAD=spread, ITERATIONS=ITERATIONS
    )


def sources(dtype: torch.dtype, mode: str) -> tuple[Source, ...]:
    if mode == "nvfp4":
        return source(dtype, mode), source(dtype, "fp8", "SHARED")
    return tuple(source(dtype, mode, spread) for spread in SPREADS)


def channels_of(shape: Sequence[int], scale_shape: Sequence[int]) -> Channels:
    """Describes a tensor as [outer, count, inner], where each index along `count` has a scale of its own."""
    scale_shape = [1] * (len(shape) - len(scale_shape)) + list(scale_shape)
    scale_axes = [axis for axis, size in enumerate(scale_shape) if size > 1]
    first, end = (scale_axes[0], scale_axes[-1] + 1) if scale_axes else (0, 0)
    require(list(shape[first:end]) == scale_shape[first:end], "the scales' axes are not neighbours")
    values, inner = math.prod(shape), math.prod(shape[end:])
    return Channels(values, divisor(inner, values - 1), divisor(math.prod(scale_shape), values // inner))


def in_one_pass(channels: Channels) -> bool:
    """Returns whether each channel is one run of values that a block can hold in its registers."""
    size = channels.inner.divisor
    return size % 8 == 0 and size <= LONGEST_RUN and size * channels.count.divisor == channels.values


def _peaks(x: Tensor, mode: str, channels: Channels, alarm: Tensor | None) -> Tensor:
    """Returns each channel's largest absolute value."""
    run = 1 if channels.spread == "RAGGED" else 8
    count = channels.count.divisor
    period = run if count == 1 else count * channels.inner.divisor
    # A thread's reads lie `step` values apart. That is a whole number of periods, so they stay in the same channels.
    values_at_once = 1024 * card(x.device).multiprocessors * run
    step = min(channels.values, period * max(1, values_at_once // period))
    peaks = x.new_zeros((count,), dtype=torch.float32)
    kernel(source(x.dtype, mode, channels.spread), "find_peaks", x.device)(
        ceil_div(step, run * THREADS), THREADS, x, peaks, channels, step, alarm
    )
    return peaks


def quantize(x: Tensor, mode: str, scale_shape: Sequence[int], alarm: Tensor | None) -> tuple[Tensor, Tensor]:
    """x is dense, aligned and not empty, and any groups are an axis of their own."""
    channels = channels_of(x.shape, scale_shape)
    variant = source(x.dtype, mode, channels.spread)
    size = channels.inner.divisor
    codes = x.new_empty(x.shape, dtype=CODE_TYPES[mode])
    if not in_one_pass(channels):
        scales = exact_quotient(_peaks(x, mode, channels, alarm), LARGEST_CODES[mode])
        count = channels.count.divisor
        blocks = channels.blocks(8)
        if channels.spread == "COLUMNS":
            blocks = ceil_div(ceil_div(channels.values // count, ITERATIONS) * count, 8 * THREADS)
        kernel(variant, "apply_scales", x.device)(blocks, THREADS, x, scales, codes, channels)
        return codes, scales.view(scale_shape)
    scales = x.new_empty(scale_shape, dtype=torch.float32)
    if size <= 256 and size.bit_count() == 1:
        entry = "quantize_groups"
        blocks = channels.blocks(8)
        threads = THREADS
    else:
        entry = "quantize_rows"
        blocks = scales.numel()
        threads = 32 * ceil_div(size, 32 * 8 * ITERATIONS)
    kernel(variant, entry, x.device)(blocks, threads, x, codes, scales, channels.values, size, alarm)
    return codes, scales


def dequantize(q: QuantizedTensor, x: Tensor) -> Tensor:
    """Writes into x, which is dense and aligned."""
    require(all(tensor.device == x.device for tensor in q.tensors.values()), "the operands' devices differ")
    if not x.numel():
        return x
    assert q.scale is not None
    if q.tensor_scale is None:
        _dequantize_bytes(q, x, q.scale)
    else:
        _dequantize_nvfp4(q, x, q.scale, q.tensor_scale)
    return x


def _dequantize_bytes(q: QuantizedTensor, x: Tensor, scale: Tensor) -> None:
    require(q.data.dtype == CODE_TYPES.get(q.mode) and scale.dtype == torch.float32, "the operands' types differ")
    require(q.data.shape == q.shape and scale.ndim <= q.data.ndim + 1, "the shapes differ")
    channels = channels_of(as_scaled(q.data, scale).shape, scale.shape)
    kernel(source(x.dtype, q.mode, channels.spread), "dequantize", q.device)(
        channels.blocks(16 // x.itemsize), THREADS, dense_and_aligned(q.data), dense_and_aligned(scale), x, channels
    )


def quantize_nvfp4(x: Tensor, alarm: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    blocks = count_blocks(x.shape, NVFP4_BLOCK)
    whole = channels_of(x.shape, ())
    tensor_scale = exact_quotient(_peaks(x, "fp8", whole, alarm), E4M3_MAX * E2M1[-1]).view(())
    codes = x.new_empty((*x.shape[:-1], 8 * blocks), dtype=torch.uint8)
    scales = x.new_empty((*x.shape[:-1], blocks), dtype=torch.float8_e4m3fn)
    kernel(source(x.dtype, "nvfp4"), "quantize", x.device)(
        whole.blocks(8), THREADS, x, tensor_scale, codes, scales, x.numel()
    )
    return codes, scales, tensor_scale


def _dequantize_nvfp4(q: QuantizedTensor, x: Tensor, scale: Tensor, tensor_scale: Tensor) -> None:
    types = q.data.dtype, scale.dtype, tensor_scale.dtype
    require(types == (torch.uint8, torch.float8_e4m3fn, torch.float32), "the operands' types differ")
    sizes = 2 * q.data.numel(), NVFP4_BLOCK * scale.numel(), tensor_scale.numel()
    require(sizes == (q.shape.numel(), q.shape.numel(), 1), "the shapes differ")
    kernel(source(x.dtype, "nvfp4"), "dequantize", q.device)(
        ceil_div(x.nbytes, 16 * THREADS * ITERATIONS),
        THREADS,
        *(dense_and_aligned(q.data), scale.contiguous(), tensor_scale, x, x.numel()),
    )
