"""Rows in the form that an eight-bit GEMM reads: rotated, with one scale for each row."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.errors import InputError
from zimage.formats.codec import encode_scaled
from zimage.formats.rotation import GROUPS, group_for, rotate
from zimage.formats.tensor import CODE_TYPES
from zimage.ops.core.cases import Case, OperandMaker, has_fp32_range
from zimage.ops.core.launching import HALF_TYPES, TENSOR_CORE_SM, require_rows, threads_for_row
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import FLOATS, TYPE_NAMES, Variant
from zimage.ops.rms_affine import VALUES_PER_THREAD as NORM_VALUES_PER_THREAD
from zimage.ops.rms_affine import in_torch as rms_affine_in_torch
from zimage.ops.rms_affine import launch_rows, rms_affine

VALUES_PER_THREAD = 32


@functools.cache
def _source(normed: bool, mode: str, group: int, rotated: torch.dtype) -> Source:
    """`rotated` is the type in which the rotation is multiplied. With `normed`, a norm of BF16 rows comes first."""
    oldest_sm = max(TENSOR_CORE_SM[rotated], TENSOR_CORE_SM[CODE_TYPES[mode]])
    variant = functools.partial(Source.of, oldest_sm=oldest_sm, CODE=mode, GROUP=group)
    if normed:
        return variant(
            "rms_affine.cu", ELEMENT="bf16", NORMED=TYPE_NAMES[rotated], VALUES_PER_THREAD=NORM_VALUES_PER_THREAD[2]
        )
    return variant("quant/rotate.cu", ELEMENT=TYPE_NAMES[rotated], VALUES_PER_THREAD=VALUES_PER_THREAD)


def _sources(normed: bool) -> dict[Variant, tuple[Source, ...]]:
    return {
        Variant(dtype, mode): (_source(normed, mode, group_for(mode, GROUPS[0]), dtype),) if dtype in HALF_TYPES else ()
        for mode in CODE_TYPES
        for dtype in FLOATS
    }


def _check(x: Tensor, mode: str, group: int) -> None:
    if mode not in CODE_TYPES or group not in GROUPS or x.ndim != 2 or x.shape[1] % group:
        raise InputError(
            f"{list(x.shape)} cannot be quantised to {mode!r} in groups of {group}; x must be a matrix, the mode int8 "
            f"or fp8, and the group one of {GROUPS} that divides the rows"
        )


def _outputs(x: Tensor, normed: bool, mode: str, group: int, rotated: torch.dtype) -> tuple[Source, Tensor, Tensor]:
    _check(x, mode, group)
    require(rotated in HALF_TYPES, f"there is no kernel for {rotated}")
    source = _source(normed, mode, group, rotated)
    require(source.runs_on(card(x.device).sm), f"the card has no tensor cores for {mode} or {rotated}")
    return source, x.new_empty(x.shape, dtype=CODE_TYPES[mode]), x.new_empty((len(x), 1), dtype=torch.float32)


def _rotate_quantize(x: Tensor, mode: str, group: int) -> tuple[Tensor, Tensor]:
    """Returns codes and their scales, [rows, 1]. A row with a NaN or an infinity gets such a scale."""
    _check(x, mode, group)
    return encode_scaled(rotate(x.float(), group), mode, [1])


def _launch_rotate_quantize(x: Tensor, mode: str, group: int) -> tuple[Tensor, Tensor]:
    source, codes, scales = _outputs(x, False, mode, group, x.dtype)
    require_rows(x, x)
    threads = threads_for_row(x.shape[1], VALUES_PER_THREAD)
    kernel(source, "rotate", x.device)(len(x), threads, x, x.stride(0), codes, scales, x.shape[1])
    return codes, scales


def _rms_affine_8bit(
    x: Tensor,
    scale: Tensor,
    eps: float,
    branch: Tensor | None,
    gate: Tensor | None,
    mode: str,
    group: int,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """Returns `rms_affine`'s sum, and the codes and scales of its norm, which is first rounded to `dtype`."""
    x, y = rms_affine(x, scale, eps, branch, gate, dtype=dtype)
    return x, *rotate_quantize(y, mode, group)


def _launch_rms_affine_8bit(
    x: Tensor,
    scale: Tensor,
    eps: float,
    branch: Tensor | None,
    gate: Tensor | None,
    mode: str,
    group: int,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    require(x.dtype == torch.bfloat16, f"there is no kernel for {x.dtype}")
    source, codes, scales = _outputs(x, True, mode, group, dtype or x.dtype)
    total = None if branch is None else x.new_empty(x.shape)
    launch_rows(source, x, scale, eps, branch, gate, None, total, codes, scales)
    return x if total is None else total, codes, scales


def _rms_affine_8bit_in_torch(
    x: Tensor, scale: Tensor, eps: float, branch: Tensor | None, gate: Tensor | None, mode: str, group: int, *_: object
) -> tuple[Tensor, Tensor]:
    if x.dtype != torch.float64:  # torch has no such op to time, so this only gives the true values.
        raise NotImplementedError
    x, y = rms_affine_in_torch(x, scale, eps, branch, gate)
    return x, rotate(y, group)


def _rotate_quantize_in_torch(x: Tensor, mode: str, group: int) -> Tensor:
    if x.dtype != torch.float64:
        raise NotImplementedError
    return rotate(x, group)


def _cases(arguments: Callable[[OperandMaker, Tensor, int], tuple[object, ...]], widest: int) -> tuple[Case, ...]:
    def case(name: str, tokens: int, dim: int, group: int | None, size: float = 1, strided: bool = False) -> Case:
        return Case(
            name,
            lambda make: arguments(
                make, make.rows(tokens, dim, size=size, strided=strided), group or group_for(make.other, dim)
            ),
            large=tokens > 1000,
            only=lambda variant: size < 1e3 or has_fp32_range(variant),
        )

    return (
        case("1024x1024", 4128, widest, None),
        case("strided", 7, 3840, 256, strided=True),
        case("beyond FP16", 4, 256, 256, size=1e5),
        *(case(f"groups of {group}", 5, 576, group) for group in GROUPS[1:]),
    )


def _norm_arguments(make: OperandMaker, x: Tensor, group: int) -> tuple[object, ...]:
    """The norm's result has the variant's type. If that is FP16, the residual stream is BF16."""
    stream = torch.bfloat16 if make.dtype == torch.float16 else make.dtype
    scale, gate = make.factors(2, x.shape[1])
    return x.to(stream), scale, 1e-5, make.rows(*x.shape).to(stream), gate, make.other, group, make.dtype


rotate_quantize = Op(
    "rotate_quantize",
    "the codes and row scales of x, after a Hadamard rotation of each `group` of values",
    _rotate_quantize,
    _launch_rotate_quantize,
    _sources(normed=False),
    _cases(lambda make, x, group: (x, make.other, group), 10_240),
    _rotate_quantize_in_torch,
    judged_by="codes",
)

rms_affine_8bit = Op(
    "rms_affine_8bit",
    "`rms_affine`, with its norm passed through `rotate_quantize`",
    _rms_affine_8bit,
    _launch_rms_affine_8bit,
    _sources(normed=True),
    _cases(_norm_arguments, 3840),
    _rms_affine_8bit_in_torch,
    judged_by="codes",
)
