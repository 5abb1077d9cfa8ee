"""A 1x1 or 3x3 convolution of a channels-last picture, with its bias, a residual, and the enlargement before it."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.cuda.launch import kernel, tensor_map
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import (
    address,
    ceil_div,
    half_sources,
    on_hopper,
    require_rows,
    whole_clusters,
)
from zimage.ops.core.op import Cost, Op, require
from zimage.ops.core.variants import Variant

PATCH = 16
SLAB_ROWS = 64
THREADS = 384
SHARED_BYTES = 217 * 1024


class Convolution(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("out", "residual", "bias")] + [
        (name, ctypes.c_int) for name in ("height", "width", "channels", "features", "taps")
    ]


SOURCES = half_sources(
    "conv.cu", Convolution, PATCH=PATCH, SLAB_ROWS=SLAB_ROWS, THREADS=THREADS, SHARED_BYTES=SHARED_BYTES
)


def reference(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None, enlarge: bool = False) -> Tensor:
    """x: [height, width, channels]. weight: [features, taps, taps, channels]. bias: [features] FP32.

    Zero padding keeps the size. `enlarge` first repeats every pixel 2x2.
    """
    if enlarge:
        x = x[:, None, :, None].expand(-1, 2, -1, 2, -1).reshape(2 * x.shape[0], 2 * x.shape[1], -1)
    y = F.conv2d(
        x[None].permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias.to(x.dtype), padding=weight.shape[1] // 2
    )
    y = y[0].permute(1, 2, 0).contiguous()
    return y if residual is None else y.add_(residual)


def _folded(weight: Tensor) -> Tensor:
    """Returns four 2x2 filters that do to a picture what this 3x3 filter does to the picture enlarged twice.

    There is one for each place in a 2x2 square of the result: [4 * features, 2, 2, channels].
    """

    def fold(taps: Tensor, axis: int) -> Tensor:
        before, middle, after = taps.unbind(axis)
        return torch.stack([torch.stack([before, middle + after], axis), torch.stack([before + middle, after], axis)])

    return fold(fold(weight.float(), -2), -3).flatten(0, 2).to(weight.dtype)


def launch(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None, enlarge: bool = False) -> Tensor:
    height, width, channels = x.shape
    features, taps = weight.shape[:2]
    zoom = 2 if enlarge else 1
    shape = (zoom * height, zoom * width, features)
    require(on_hopper(x.device), "the kernel is for Hopper")
    require(taps == 3 or (taps == 1 and not enlarge), "the filter is neither 3x3 nor 1x1")
    require(weight.shape[2:] == (taps, channels) and (residual is None or residual.shape == shape), "the shapes differ")
    require(
        bias.shape == (features,) and bias.dtype == torch.float32 and bias.device == x.device, "the bias is not FP32"
    )
    if missing := -channels % 8:  # A photo has three colours, and TMA needs whole runs of 16 bytes.
        x, weight, channels = F.pad(x, (0, missing)), F.pad(weight, (0, missing)), channels + missing
    require_rows(x, x, weight, residual, dense=True)
    if enlarge:
        weight = _folded(weight)
        taps = 2
    bias = bias.contiguous()
    out = x.new_empty((*shape[:2], 8 * ceil_div(features, 8)))
    addresses = out.data_ptr(), address(residual), bias.data_ptr()
    kernel(SOURCES[Variant(x.dtype)][0], "conv", x.device, SHARED_BYTES)(
        whole_clusters(x.device),
        THREADS,
        tensor_map(x, PATCH + 2, PATCH),
        tensor_map(weight.flatten(1), SLAB_ROWS),
        Convolution(*addresses, height, width, channels, features, taps),
    )
    return out[..., :features]


def _case(
    name: str, shape: tuple[int, int, int], features: int, taps: int = 3, residual: bool = False, enlarge: bool = False
) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        added = make.rows(*shape[:2], features) if residual else None
        x, weight = make.rows(*shape), make.weight(features, taps, taps, shape[2])
        # A pixel of only three values could be nearly zero, where a relative error means nothing. The bias avoids that.
        return x, weight, make.normal(features) + (4 if features < 8 else 0), added, enlarge

    return Case(name, arguments, large=shape[0] > 250)


conv = Op(
    "conv",
    "a 1x1 or 3x3 convolution of a channels-last picture, with bias, residual and enlargement",
    reference,
    launch,
    SOURCES,
    cases=(
        _case("1024x1024", (1024, 1024, 128), 128, residual=True),
        _case("256x256, enlarged", (256, 256, 512), 512, enlarge=True),
        _case("the smallest latent", (2, 2, 16), 512),
        _case("to three colours", (33, 17, 128), 3),
        _case("from three colours", (33, 17, 3), 128),
        _case("past every edge", (17, 49, 72), 136, residual=True),
        _case("enlarged", (19, 21, 48), 48, enlarge=True),
        _case("1x1", (18, 33, 136), 72, taps=1),
        _case("1x1, several waves", (100, 170, 64), 256, taps=1, residual=True),
    ),
    in_torch=reference,
    roundings=3,
    cost=lambda y, _, weight, *__: Cost(flop=2 * y.numel() * weight[0].numel()),
)
