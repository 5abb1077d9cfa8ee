"""Normalised attention guidance (arXiv 2505.21179), which steers attention's output away from a negative prompt's."""

import torch
from torch import Tensor

from zimage.cuda.launch import kernel
from zimage.errors import InputError
from zimage.ops.core.cases import Case, OperandMaker, has_fp32_range
from zimage.ops.core.launching import float_sources, require_rows, threads_for_row
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import Variant

VALUES_PER_THREAD = 16
SOURCES = float_sources("nag.cu", portable=True, VALUES_PER_THREAD=VALUES_PER_THREAD)


def _why_not_partners(positive: Tensor, negative: Tensor, own_rows: int) -> str | None:
    if not positive.ndim == negative.ndim == 2 or positive.shape[1] != negative.shape[1]:
        return f"positive and negative must be [rows, dim], not {list(positive.shape)} and {list(negative.shape)}"
    if own_rows < 0 or len(negative) < max(len(positive), own_rows):
        return f"the negative has {len(negative)} rows, but needs {len(positive)} partners and {own_rows} of its own"
    return None


def in_torch(positive: Tensor, negative: Tensor, scale: Tensor, own_rows: int, tau: float, alpha: float) -> Tensor:
    partners = negative.roll(-own_rows, dims=0)[: len(positive)]
    guided = positive + (scale - 1).to(positive.dtype) * (positive - partners)
    limit, norm = tau * positive.abs().sum(-1, keepdim=True), guided.abs().sum(-1, keepdim=True)
    guided = torch.where(norm > limit, guided * (limit / norm), guided)
    return torch.cat([negative[:own_rows], alpha * guided + (1 - alpha) * positive])


def reference(positive: Tensor, negative: Tensor, scale: Tensor, own_rows: int, tau: float, alpha: float) -> Tensor:
    """Returns the negative's first `own_rows` rows, and then the positive's rows, guided.

    positive, negative: [rows, dim]. scale: [1] FP32, a tensor so that one CUDA graph serves every scale.
    The partner n of the positive's row r is the negative's row `(own_rows + r) % len(negative)`. A row z becomes
    `g = z + (scale - 1) * (z - n)`, which is capped at `tau` times the L1 norm of z, and then `lerp(z, g, alpha)`.
    """
    if fault := _why_not_partners(positive, negative, own_rows):
        raise InputError(fault)
    return in_torch(positive.float(), negative.float(), scale, own_rows, tau, alpha).to(positive.dtype)


def launch(positive: Tensor, negative: Tensor, scale: Tensor, own_rows: int, tau: float, alpha: float) -> Tensor:
    require(not _why_not_partners(positive, negative, own_rows), "the shapes differ")
    require_rows(positive, positive, negative, dense=True)
    is_one_number = scale.numel() == 1 and scale.dtype == torch.float32 and scale.device == positive.device
    require(is_one_number, "the scale is not one FP32 number on the device")
    rows, dim = positive.shape
    out = positive.new_empty((own_rows + rows, dim))
    kernel(SOURCES[Variant(positive.dtype)][0], "nag", positive.device)(
        len(out),
        threads_for_row(dim, VALUES_PER_THREAD),
        *(positive, negative, scale, out, own_rows, len(negative), dim, float(tau), float(alpha)),
    )
    return out


def _case(name: str, rows: int, negative_rows: int, own_rows: int, dim: int, scale: float, size: float = 1) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        positive, negative = (make.rows(count, dim, size=size) for count in (rows, negative_rows))
        return positive, negative, torch.full([1], scale, device=make.device), own_rows, 3.5, 0.4

    return Case(name, arguments, large=rows > 1000, only=lambda variant: size < 1e3 or has_fp32_range(variant))


nag = Op(
    "nag",
    "attention's output, steered away from its output for a negative prompt",
    reference,
    launch,
    SOURCES,
    cases=(
        _case("512x512", 1056, 1056, 32, 3840, 2.0),
        _case("1024x1024", 4128, 4128, 32, 3840, 2.0),
        _case("one short row", 1, 1, 0, 8, 2.0),
        _case("past a warp, capped", 5, 5, 2, 520, 9.0),
        _case("a longer negative", 7, 10, 5, 3840, 3.0),
        _case("beyond FP16", 4, 4, 1, 256, 3.0, size=1e5),
    ),
    in_torch=in_torch,
    roundings=2,
)
