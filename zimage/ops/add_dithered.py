"""Adds a change to a weight, and rounds so that a change smaller than the type's step is kept on average."""

import torch
from torch import Tensor

from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.errors import InputError
from zimage.formats.numbers import exact_quotient, has_values
from zimage.formats.tensor import CODE_TYPES, LARGEST_CODES
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import require_rows
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import TYPE_NAMES, Variant

STORED_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, **CODE_TYPES}
STORED_NAMES = {dtype: name for name, dtype in STORED_TYPES.items()}
# A row's change is faint if it is shorter than this many times its steps. Plain rounding would lose over 5% of it.
FAINT_STEPS = 0.7
PERIOD = 1 << 24
# As fractions of the period, these are far from every simple ratio, so any patch of a matrix gets an even spread.
ROW_STRIDE, COLUMN_STRIDE = 12_664_745, 9_560_333
EXPONENT_BITS = 0x7F800000
THREADS = 256


def _dither(like: Tensor, first_row: int) -> Tensor:
    """Returns a number from -1/2 to 1/2 for each place of a matrix. It is the same on every device, and every time."""
    rows = torch.arange(first_row, first_row + len(like), device=like.device) * ROW_STRIDE % PERIOD / PERIOD
    columns = torch.arange(like.shape[1], device=like.device) * COLUMN_STRIDE % PERIOD / PERIOD
    return (rows[:, None] + columns).frac_().sub_(0.5)


def _steps(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the distance between neighbouring values of `dtype` at each x."""
    if dtype == torch.int8:
        return x.new_ones(()).expand_as(x)
    numbers = torch.finfo(dtype)
    return (x.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_min_(numbers.tiny).mul_(numbers.eps)


def _check(change: Tensor, weight: Tensor, scales: Tensor | None) -> str:
    """Returns the name of the weight's type."""
    name = STORED_NAMES.get(weight.dtype, "")
    scales_shape = None if scales is None else scales.shape
    needed_shape = (len(weight), 1) if name in CODE_TYPES else None
    if not name or weight.ndim != 2 or change.shape != weight.shape or scales_shape != needed_shape:
        raise InputError(
            f"a change of {list(change.shape)} cannot be added to {list(weight.shape)} {weight.dtype}; the weight must "
            "be a matrix of the same shape in 16 bits, or in eight with scales of [rows, 1]"
        )
    return name


def reference(change: Tensor, weight: Tensor, scales: Tensor | None = None, first_row: int = 0) -> tuple[Tensor, ...]:
    """Returns the sum in the weight's type, and its scales if that has eight bits. Faint rows are dithered.

    change, weight: [rows, depth], from row `first_row` of their matrix on. scales: [rows, 1].
    """
    name = _check(change, weight, scales)
    stored, change = weight.float(), change.float()
    step_size = _steps(stored, weight.dtype).norm(dim=1, keepdim=True)
    if scales is None:
        units = stored + change
    else:
        step_size *= scales.abs()
        total = stored * scales + change
        # A row keeps its scale where it can, since another would round every value anew.
        needed = exact_quotient(total.abs().amax(1, keepdim=True), LARGEST_CODES[name])
        scales = torch.maximum(needed, scales.abs()).clamp_min(torch.finfo().tiny)
        units = total * scales.reciprocal()
    change_size = change.norm(dim=1, keepdim=True)
    is_faint = (change_size > 0) & (change_size < FAINT_STEPS * step_size)
    # Dithering is slow on a CPU. A GPU would have to be waited for to find out that it is not needed.
    if not (units.is_cpu and has_values(units)) or is_faint.any():
        steps = _steps(units, weight.dtype)
        units = torch.where(is_faint, (units / steps).add_(_dither(units, first_row)).round_().mul_(steps), units)
    if scales is None:
        return (units.to(weight.dtype),)
    units = units.clamp_(-LARGEST_CODES[name], LARGEST_CODES[name])
    return (units.round_() if name == "int8" else units).to(weight.dtype), scales


def _source(change: torch.dtype, stored: str) -> Source:
    numbers = torch.finfo(torch.float32 if stored == "int8" else STORED_TYPES[stored])
    floats = {"SMALLEST_NORMAL": numbers.tiny, "EPSILON": numbers.eps, "FAINT_STEPS": FAINT_STEPS}
    floats["LARGEST_CODE"] = LARGEST_CODES.get(stored, 1.0)
    macros = {"CHANGE": TYPE_NAMES[change], "STORED": stored, "CODES": int(stored in CODE_TYPES), "THREADS": THREADS}
    macros |= {"PERIOD": PERIOD, "ROW_STRIDE": ROW_STRIDE, "COLUMN_STRIDE": COLUMN_STRIDE}
    macros |= {name: f"{value}f" for name, value in floats.items()}
    return Source.of("quant/add_dithered.cu", oldest_sm=75, hopper_only=False, portable=False, **macros)


SOURCES: dict[Variant, tuple[Source, ...]] = {
    Variant(change, stored): (_source(change, stored),)
    for change in (torch.float32, torch.bfloat16)
    for stored in STORED_TYPES
}


def launch(change: Tensor, weight: Tensor, scales: Tensor | None = None, first_row: int = 0) -> tuple[Tensor, ...]:
    [source] = SOURCES[Variant(change.dtype, _check(change, weight, scales))]
    require_rows(change, change, dense=True)
    require_rows(change, weight, dtype=weight.dtype, dense=True)
    out_scales = None
    if scales is not None:
        is_plain = (scales.dtype, scales.device) == (torch.float32, change.device) and scales.is_contiguous()
        require(is_plain, "the scales are not dense FP32")
        out_scales = scales.new_empty(scales.shape)
    out = weight.new_empty(weight.shape)
    kernel(source, "add_dithered", change.device)(
        len(weight), THREADS, change, weight, scales, out, out_scales, weight.shape[1], first_row
    )
    return (out,) if out_scales is None else (out, out_scales)


def _case(name: str, rows: int, depth: int, first_row: int = 0) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        """The rows' changes go from none, through faint ones, to some as large as the weight."""
        weight, scales = make.normal(rows, depth), None
        sizes = torch.tensor([1e-5, 1, 0, 3e-2, 3e-4], device=make.device).repeat(rows)[:rows, None]
        change = (make.normal(rows, depth) * sizes).to(make.dtype)
        if make.other in CODE_TYPES:
            scales = weight.abs().amax(1, keepdim=True) / LARGEST_CODES[make.other]
            weight = (weight / scales).round()
        return change, weight.to(STORED_TYPES[make.other]), scales, first_row

    return Case(name, arguments, large=rows > 1000)


add_dithered = Op(
    "add_dithered",
    "a weight plus a change, dithered where plain rounding would lose the change",
    reference,
    launch,
    SOURCES,
    cases=(
        _case("a projection", 3840, 10_240),
        _case("one short row", 1, 16),
        _case("past a block's threads", 11, 2064, first_row=20_000),
    ),
    judged_by="bits",
)
