"""The gated residual, RMSNorm and modulation, in one pass over the residual stream."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.ops.core.cases import Case, OperandMaker, has_fp32_range, only_bf16
from zimage.ops.core.launching import require_rows, threads_for_row
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import FLOATS, TYPE_NAMES, Variant

# By the values' size in bytes. With 24, the transformer's 3840 values fill five warps. On an H200, 16 is about 2%
# slower. FP32 has registers only for 16.
VALUES_PER_THREAD = {2: 24, 4: 16}


@functools.cache
def _source(dtype: torch.dtype, normed: torch.dtype) -> Source:
    return Source.of(
        "rms_affine.cu",
        portable=True,
        VALUES_PER_THREAD=VALUES_PER_THREAD[dtype.itemsize],
        ELEMENT=TYPE_NAMES[dtype],
        NORMED=TYPE_NAMES[normed],
    )


SOURCES: dict[Variant, tuple[Source, ...]] = {Variant(dtype): (_source(dtype, dtype),) for dtype in FLOATS}
SOURCES[Variant(torch.bfloat16)] += (_source(torch.bfloat16, torch.float16),)


def rms(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns `x / sqrt(mean(x^2) + eps) * weight` in FP32. On a GPU of any make, torch has one kernel for it."""
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)


def reference(
    x: Tensor,
    scale: Tensor,
    eps: float,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    centred_eps: float | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `total = x + gate * rms(branch)` and `scale * rms(total)`, each rounded once.

    x, branch: [tokens, dim]. scale, gate: [dim] FP32. With no gate the branch is added as it is.
    `centred_eps` makes the second norm a LayerNorm with that eps. `out` receives both results. `dtype` is the type of
    the second.
    """
    if branch is not None:
        x = (x.float() + (branch.float() if gate is None else rms(branch, gate, eps))).to(x.dtype)
    centred = x if centred_eps is None else x - x.float().mean(-1, keepdim=True)
    y = rms(centred, scale, eps if centred_eps is None else centred_eps).to(dtype or x.dtype)
    return (x, y) if out is None else (out[0].copy_(x), out[1].copy_(y))


def launch(
    x: Tensor,
    scale: Tensor,
    eps: float,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    centred_eps: float | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = dtype or x.dtype
    require(dtype in FLOATS and dtype.itemsize == x.itemsize, "the norm's type is not as wide as the input's")
    if out:
        require(out[0].shape == out[1].shape == x.shape, "the shapes differ")
        require_rows(x, out[0], dense=True)
        require_rows(x, out[1], dtype=dtype, dense=True)
        x_out: Tensor | None = out[0]
        y = out[1]
    else:
        x_out = None if branch is None else x.new_empty(x.shape)
        y = x.new_empty(x.shape, dtype=dtype)
    launch_rows(_source(x.dtype, dtype), x, scale, eps, branch, gate, centred_eps, x_out, y, None)
    total = x if x_out is None else x_out
    return total, y


def launch_rows(
    source: Source,
    x: Tensor,
    scale: Tensor,
    eps: float,
    branch: Tensor | None,
    gate: Tensor | None,
    centred_eps: float | None,
    *outputs: Tensor | None,
) -> None:
    """Launches rms_affine.cu. `outputs` are the sum, the norm and the norm's scales, of which two may be None."""
    require(x.ndim == 2 and (branch is None or branch.shape == x.shape), "the shapes differ")
    tokens, dim = x.shape
    require_rows(x, x, branch)
    require_rows(x, scale, gate, dtype=torch.float32)
    require(all(t is None or t.shape == (dim,) for t in (scale, gate)), "scale or gate is not as long as a row")
    kernel(source, "rms_affine", x.device)(
        tokens,
        threads_for_row(dim, VALUES_PER_THREAD[x.itemsize]),
        *(x, x.stride(0), branch, 0 if branch is None else branch.stride(0), gate, scale, *outputs, dim),
        *(float(eps if centred_eps is None else centred_eps), float(eps), centred_eps is not None),
    )


def in_torch(
    x: Tensor,
    scale: Tensor,
    eps: float,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    centred_eps: float | None = None,
    *_: object,
) -> tuple[Tensor, Tensor]:
    dim = x.shape[1:]
    scale = scale.to(x.dtype)
    if branch is not None:
        x = x + (branch if gate is None else F.rms_norm(branch, dim, gate.to(x.dtype), eps))
    return x, F.rms_norm(x, dim, scale, eps) if centred_eps is None else F.layer_norm(x, dim, scale, eps=centred_eps)


def _gated(name: str, tokens: int, dim: int, size: float = 1, strided: bool = False) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        x, branch = (make.rows(tokens, dim, size=size, strided=strided) for _ in range(2))
        return x, make.factors(dim), 1e-5, branch, make.factors(dim)

    return Case(name, arguments, large=tokens > 1000, only=lambda variant: size < 1e3 or has_fp32_range(variant))


def _gated_to_fp16(make: OperandMaker) -> tuple[object, ...]:
    centred_eps = out = None
    return *_gated("", 9, 3840).arguments(make), centred_eps, out, torch.float16


def _to_fp16(make: OperandMaker) -> tuple[object, ...]:
    branch = gate = centred_eps = out = None
    return make.rows(9, 3840, size=1e5), make.factors(3840), 1e-5, branch, gate, centred_eps, out, torch.float16


rms_affine = Op(
    "rms_affine",
    "x + gate * rms(branch), and the RMSNorm of that times scale",
    reference,
    launch,
    SOURCES,
    cases=(
        _gated("512x512", 1056, 3840),
        _gated("1024x1024", 4128, 3840),
        _gated("one short row", 1, 8),
        _gated("past a warp", 5, 776),
        _gated("strided", 7, 3840, strided=True),
        _gated("beyond FP16", 4, 256, size=1e5),
        _gated("as small as eps", 4, 256, size=3e-3),
        Case("no branch", lambda make: (make.rows(9, 2560), make.factors(2560), 1e-6)),
        Case("no gate", lambda make: (make.rows(9, 2560), make.factors(2560), 1e-6, make.rows(9, 2560))),
        Case("to FP16", _to_fp16, only=only_bf16()),
        # The sum is rounded to BF16 before its norm, so the FP16 result has an error of up to 2^-8.
        Case("gated, to FP16", _gated_to_fp16, only=only_bf16(), sensitivity=200),
        Case("centred", lambda make: (make.rows(9, 192) + 3, make.factors(192), 1e-5, None, None, 0.5)),
    ),
    in_torch=in_torch,
    roundings=2,
)
