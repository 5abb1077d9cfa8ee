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
COSTLY = ("expm1_of", "gelu_erf", "softplus", "tanhf")
Axis = tuple[int, tuple[int, ...]]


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
        FORMULA=formula,
        OPERANDS=operands,
        ELEMENT=TYPE_NAMES[element],
        RESULT=TYPE_NAMES[result],
        OUTER_AXES=OUTER_AXES,
        RUN_ITERATIONS=_run_iterations(formula),
        VALUE_ITERATIONS=VALUE_ITERATIONS,
    )


def apply(formula: str, *operands: Tensor, numbers: Sequence[float] = (), out: Tensor | None = None) -> Tensor:
    """The operands are of one shape and type. A new result takes the order of axes in memory that the first has."""
    x = operands[0]
    out = _empty_like(x) if out is None else out
    tensors = (out, x, operands[-1])
    require(out.dtype in FLOATS and all(tensor.device == x.device for tensor in tensors), "the operands' types differ")
    if not out.numel():
        return out
    (width, steps), *outer = _merged(out.shape, tuple(tensor.stride() for tensor in tensors))
    require(len(outer) <= OUTER_AXES, f"the operands have more than {1 + OUTER_AXES} axes that cannot be merged")
    run = 16 // out.itemsize
    aligned = all(
        (steps[i] == 1 and tensors[i].data_ptr() % 16 == 0 and not any(strides[i] % run for _, strides in outer))
        or (i == 2 and steps[i] == 0)
        for i in range(3)
    )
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
def _merged(shape: torch.Size, strides: tuple[tuple[int, ...], ...]) -> tuple[Axis, ...]:
    """Returns each axis's size and strides, from the inside of the first tensor. Contiguous axes are merged."""
    axes: list[Axis] = []
    for steps, size in sorted(zip(zip(*strides, strict=True), shape, strict=True)):
        if axes and steps == tuple(step * axes[-1][0] for step in axes[-1][1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, steps))
    return tuple(axes) or ((1, (1, 1, 1)),)


@functools.lru_cache(maxsize=1024)
def _layout(axes: tuple[Axis, ...], values_per_thread: int) -> Layout:
    sizes = [ceil_div(axes[0][0], values_per_thread), *(size for size, _ in axes[1:])]
    layout = Layout(torch.Size(sizes).numel(), axes[0][0], len(axes) - 1)
    for index, (size, (_, strides)) in enumerate(zip(sizes, axes, strict=True)):
        layout.strides[index][:] = strides
        if index < OUTER_AXES:
            layout.sizes[index] = divisor(size, layout.threads - 1)
    return layout
