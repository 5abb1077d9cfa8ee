"""GroupNorm and SiLU on a channels-last picture."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.launch import kernel
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import ceil_div, float_sources, require_rows
from zimage.ops.core.op import Cost, Op, require
from zimage.ops.core.variants import Variant

THREADS = 256
IN_FLIGHT = 4  # The number of 16-byte loads that a thread starts before it uses the first.
BYTES_PER_BLOCK = THREADS * IN_FLIGHT * 16
SOURCES = float_sources("group_norm.cu", portable=True, THREADS=THREADS, IN_FLIGHT=IN_FLIGHT)


def reference(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, activate: bool) -> Tensor:
    """x: [height, width, channels]. weight, bias: [channels] FP32. SiLU follows if `activate`."""
    y = F.group_norm(x[None].permute(0, 3, 1, 2), groups, weight.to(x.dtype), bias.to(x.dtype), eps)
    return (F.silu(y, inplace=True) if activate else y)[0].permute(1, 2, 0).contiguous()


def launch(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, activate: bool) -> Tensor:
    height, width, channels = x.shape
    require(channels * x.itemsize <= 16 * THREADS, "a pixel is wider than a block")
    require(channels % groups == 0 and weight.shape == bias.shape == (channels,), "the shapes differ")
    require_rows(x, x, dense=True)
    require_rows(x, weight, bias, dtype=torch.float32)
    source = SOURCES[Variant(x.dtype)][0]
    pixels = height * width
    needed = ceil_div(x.nbytes, BYTES_PER_BLOCK)
    blocks = min(needed, 4 * card(x.device).multiprocessors)
    partials = x.new_empty((groups, blocks, 2), dtype=torch.float64)
    affine = weight.new_empty((2, channels))
    y = x.new_empty(x.shape)
    kernel(source, "group_sums", x.device)(blocks, THREADS, x, partials, pixels, channels, groups)
    kernel(source, "group_affine", x.device)(
        groups, 32, partials, blocks, weight, bias, affine, pixels, channels, float(eps)
    )
    kernel(source, "group_apply", x.device)(needed, THREADS, x, affine, y, pixels, channels, activate)
    return y


def _case(name: str, shape: tuple[int, int, int], groups: int, activate: bool = True, mean: float = 0) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        return make.rows(*shape) + mean, make.factors(shape[2]), make.normal(shape[2]), groups, 1e-6, activate

    return Case(name, arguments, large=shape[0] > 500)


group_norm = Op(
    "group_norm",
    "GroupNorm and SiLU of a channels-last picture",
    reference,
    launch,
    SOURCES,
    cases=(
        _case("1024x1024", (1024, 1024, 128), 32),
        _case("the smallest latent", (2, 2, 512), 32),
        _case("groups across fragments", (37, 41, 48), 4),
        _case("no SiLU, far from zero", (30, 18, 256), 32, activate=False, mean=5),
    ),
    in_torch=reference,
    roundings=3,
    cost=lambda y, x, *_: Cost(2 * x.nbytes + y.nbytes),
)
