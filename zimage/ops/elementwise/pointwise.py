"""Launches pointwise.cu: one formula over tensors of one shape and any strides."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.ops.core.launching import Divisor, ceil_div, divisor
from zimage.ops.core.op import require
from zimage.ops.core.variants import FLOATS, TYPE_NAMES

OUTER_AXES = 5
THREADS = 256
VALUE_ITERATIONS = 8
# Formulas that call these do enough arithmetic to gain from a second iteration.
COSTLY = ("expm1_of", "gelu_erf", "softplus", "tanhf")
# The formula of `cpy`. That op also needs the quantised formats' kernels, so on AMD it runs its reference throughout.
COPY = "x"
# An axis's size, and the strides of out, x and y along it.
SizeAndStrides = tuple[int, tuple[int, ...]]


class Layout(ctypes.Structure):
    _fields_ = [
        ("threads", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("outer_axes", ctypes.c_int),
        ("sizes", Divisor * OUTER_AXES),
        ("strides", ctypes.c_int64 * 3 * (1 + OUTER_AXES)),
        ("numbers", ctypes.c_float * 4),
    ]


@functools.cache
def _run_iterations(formula: str) -> int:
    """On an H200 a second iteration costs relu 0.5%, and gains xielu 10%."""
    return 2 if any(name in formula for name in COSTLY) else 1


@functools.cache
def source(formula: str, operands: int, element: torch.dtype, result: torch.dtype) -> Source:
    return Source.of(
        "pointwise.cu",
        Layout,
        portable=formula != COPY,
        FORMULA=formula,
        OPERANDS=operands,
        ELEMENT=TYPE_NAMES[element],
        RESULT=TYPE_NAMES[result],
        OUTER_AXES=OUTER_AXES,
        RUN_ITERATIONS=_run_iterations(formula),
        VALUE_ITERATIONS=VALUE_ITERATIONS,
    )


def apply(formula: str, *operands: Tensor, numbers: Sequence[float] = (), out: Tensor | None = None) -> Tensor:
    """The operands have one shape and type. A new result has its axes in the same order in memory as the first has."""
    x = operands[0]
    out = _empty_like(x) if out is None else out
    tensors = (out, x, operands[-1])
    require(out.dtype in FLOATS and all(tensor.device == x.device for tensor in tensors), "the operands' types differ")
    if not out.numel():
        return out
    (width, steps), *outer = _merged(out.shape, tuple(tensor.stride() for tensor in tensors))
    require(len(outer) <= OUTER_AXES, f"the operands have more than {1 + OUTER_AXES} axes that cannot be merged")
    run = 16 // out.itemsize

    def has_aligned_runs(index: int) -> bool:
        rows_align = all(strides[index] % run == 0 for _, strides in outer)
        return steps[index] == 1 and tensors[index].data_ptr() % 16 == 0 and rows_align

    y_is_broadcast = steps[2] == 0
    aligned = has_aligned_runs(0) and has_aligned_runs(1) and (y_is_broadcast or has_aligned_runs(2))
    # One kernel takes whole runs of 16 bytes up to `split`, and another takes the rest of each row value by value.
    split = width // run * run if aligned else 0
    variant = source(formula, len(operands), x.dtype, out.dtype)
    for entry, start, end, values in (
        ("runs", 0, split, run * _run_iterations(formula)),
        ("values", split, width, VALUE_ITERATIONS),
    ):
        if start < end:
            layout = Layout.from_buffer_copy(_layout(((end - start, steps), *outer), values))
            layout.numbers[: len(numbers)] = numbers
            starts = (t.data_ptr() + start * step * t.itemsize for t, step in zip(tensors, steps, strict=True))
            kernel(variant, f"pointwise_{entry}", x.device)(ceil_div(layout.threads, THREADS), THREADS, *starts, layout)
    return out


def _empty_like(x: Tensor) -> Tensor:
    if x.is_contiguous() or 0 in x.stride():
        return x.new_empty(x.shape)
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    return x.new_empty([x.shape[axis] for axis in order]).movedim(list(range(x.ndim)), order)


@functools.lru_cache(maxsize=1024)
def _merged(shape: torch.Size, strides: tuple[tuple[int, ...], ...]) -> tuple[SizeAndStrides, ...]:
    """Returns the axes in the order of the first tensor's strides, innermost first. Contiguous axes are merged."""
    axes: list[SizeAndStrides] = []
    strides_by_axis = zip(*strides, strict=True)
    for steps, size in sorted(zip(strides_by_axis, shape, strict=True)):
        if axes:
            inner_size, inner_steps = axes[-1]
            if steps == tuple(step * inner_size for step in inner_steps):
                axes[-1] = inner_size * size, inner_steps
                continue
        if size > 1:
            axes.append((size, steps))
    return tuple(axes) or ((1, (1, 1, 1)),)


@functools.lru_cache(maxsize=1024)
def _layout(axes: tuple[SizeAndStrides, ...], values_per_thread: int) -> Layout:
    (width, _), *outer = axes
    sizes = [ceil_div(width, values_per_thread), *(size for size, _ in outer)]
    layout = Layout(torch.Size(sizes).numel(), width, len(outer))
    for index, (size, (_, strides)) in enumerate(zip(sizes, axes, strict=True)):
        layout.strides[index][:] = strides
        if index < OUTER_AXES:
            layout.sizes[index] = divisor(size, layout.threads - 1)
    return layout
