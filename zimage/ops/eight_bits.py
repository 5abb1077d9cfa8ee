"""Rows in the form that an eight-bit GEMM reads: rotated, with a scale a row."""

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
from zimage.ops.core.cases import Case, Draw, beyond_fp16
from zimage.ops.core.launching import EIGHT_BIT_SM, ceil_div, require_rows
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import FLOATS, Variant
from zimage.ops.rms_affine import VALUES_PER_THREAD as NORM_VALUES_PER_THREAD
from zimage.ops.rms_affine import launch_rows, plain, rms_affine

VALUES_PER_THREAD = {"quant/rotate.cu": 32, "rms_affine.cu": NORM_VALUES_PER_THREAD}
VALUES_PER_WARP = 32 * VALUES_PER_THREAD["quant/rotate.cu"]


@functools.cache
def _source(file: str, mode: str, group: int) -> Source:
    return Source.of(
        file,
        oldest_sm=EIGHT_BIT_SM[mode],
        ELEMENT="bf16",
        CODE=mode,
        GROUP=group,
        VALUES_PER_THREAD=VALUES_PER_THREAD[file],
    )


def _sources(file: str) -> dict[Variant, tuple[Source, ...]]:
    return {
        Variant(dtype, mode): (_source(file, mode, group_for(mode, GROUPS[0])),) if dtype == torch.bfloat16 else ()
        for mode in CODE_TYPES
        for dtype in FLOATS
    }


def _check(x: Tensor, mode: str, group: int) -> None:
    if mode not in CODE_TYPES or group not in GROUPS or x.ndim != 2 or x.shape[1] % group:
        raise InputError(
            f"{list(x.shape)} cannot take mode {mode!r} in groups of {group}; give a matrix, int8 or fp8, and one of "
            f"{GROUPS} that divides its rows"
        )


def _outputs(x: Tensor, file: str, mode: str, group: int) -> tuple[Source, Tensor, Tensor]:
    _check(x, mode, group)
    source = _source(file, mode, group)
    require(source.runs_on(card(x.device).sm), f"the card has no {mode} tensor cores")
    return source, x.new_empty(x.shape, dtype=CODE_TYPES[mode]), x.new_empty((len(x), 1), dtype=torch.float32)


def _rotate_quantize(x: Tensor, mode: str, group: int) -> tuple[Tensor, Tensor]:
    """Returns codes and their scales, [rows, 1]. A row that is not finite gets a scale that is not."""
    _check(x, mode, group)
    return encode_scaled(rotate(x.float(), group), mode, [1])


def _launch_rotate_quantize(x: Tensor, mode: str, group: int) -> tuple[Tensor, Tensor]:
    source, codes, scales = _outputs(x, "quant/rotate.cu", mode, group)
    require(x.shape[1] <= 32 * VALUES_PER_WARP, "a row does not fit in one block's registers")
    require_rows(x, x)
    threads = 32 * ceil_div(x.shape[1], VALUES_PER_WARP)
    kernel(source, "rotate", x.device)(len(x), threads, x, x.stride(0), codes, scales, x.shape[1])
    return codes, scales


def _rms_affine_8bit(
    x: Tensor, scale: Tensor, eps: float, branch: Tensor | None, gate: Tensor | None, mode: str, group: int
) -> tuple[Tensor, ...]:
    """`rms_affine`'s sum, and `rotate_quantize` of its norm."""
    x, y = rms_affine(x, scale, eps, branch, gate)
    return x, *rotate_quantize(y, mode, group)


def _launch_rms_affine_8bit(
    x: Tensor, scale: Tensor, eps: float, branch: Tensor | None, gate: Tensor | None, mode: str, group: int
) -> tuple[Tensor, ...]:
    source, codes, scales = _outputs(x, "rms_affine.cu", mode, group)
    total = None if branch is None else x.new_empty(x.shape)
    launch_rows(source, x, scale, eps, branch, gate, None, total, codes, scales)
    return x if total is None else total, codes, scales


def _plain_rms_affine_8bit(*arguments: Tensor) -> tuple[Tensor, Tensor]:
    if arguments[0].dtype != torch.float64:
        raise NotImplementedError
    x, y = plain(*arguments[:5])  # type: ignore[arg-type]
    return x, rotate(y, int(arguments[6]))


def _plain_rotate_quantize(x: Tensor, mode: str, group: int) -> Tensor:
    if x.dtype != torch.float64:
        raise NotImplementedError
    return rotate(x, group)


def _cases(arguments: Callable[[Draw, Tensor], tuple[object, ...]], widest: int) -> tuple[Case, ...]:
    def case(name: str, tokens: int, dim: int, group: int | None, size: float = 1, strided: bool = False) -> Case:
        return Case(
            name,
            lambda draw: (
                *arguments(draw, draw.rows(tokens, dim, size=size, strided=strided)),
                draw.other,
                group or group_for(draw.other, dim),
            ),
            large=tokens > 1000,
            only=lambda variant: size < 1e3 or beyond_fp16(variant),
        )

    return (
        case("1024x1024", 4128, widest, None),
        case("strided", 7, 3840, 256, strided=True),
        case("beyond FP16", 4, 256, 256, size=1e5),
        *(case(f"groups of {group}", 5, 576, group) for group in GROUPS[1:]),
    )


rotate_quantize = Op(
    "rotate_quantize",
    "the codes and row scales of x, after a Hadamard rotation of each `group` of values",
    _rotate_quantize,
    _launch_rotate_quantize,
    _sources("quant/rotate.cu"),
    _cases(lambda _, x: (x,), 10_240),
    _plain_rotate_quantize,
    judged_by="codes",
)

rms_affine_8bit = Op(
    "rms_affine_8bit",
    "`rms_affine`, with its norm passed through `rotate_quantize`",
    _rms_affine_8bit,
    _launch_rms_affine_8bit,
    _sources("rms_affine.cu"),
    _cases(lambda draw, x: (x, draw.factors(x.shape[1]), 1e-5, draw.rows(*x.shape), draw.factors(x.shape[1])), 3840),
    _plain_rms_affine_8bit,
    judged_by="codes",
)
