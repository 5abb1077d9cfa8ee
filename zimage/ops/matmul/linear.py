"""A projection with no bias."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.errors import InputError
from zimage.formats.codec import encode
from zimage.formats.tensor import QuantizedTensor
from zimage.ops.core.cases import Case, Draw, beyond_fp16
from zimage.ops.core.op import Cost, Op
from zimage.ops.core.operands import Operand
from zimage.ops.matmul import main_loops


class Plain(main_loops.Epilogue):
    _fields_ = []
    op = "linear"


def activation_dtype(weights: torch.dtype) -> torch.dtype:
    """Trained activations pass FP16's largest value, so between FP16 products they are held in FP32."""
    return torch.float32 if weights == torch.float16 else weights


def _codes(x: Operand) -> tuple[Tensor, Tensor]:
    if isinstance(x, Tensor) or x.scale is None or x.scale.shape != (x.shape[0], 1) or x.data.shape != x.shape:
        raise InputError("a quantised product takes two matrices of int8 or fp8, by row; or dequantise the operand")
    return x.data.float(), x.scale


def reference(x: Operand, weight: Operand) -> Tensor:
    """x: [tokens, depth] times weight: [features, depth] transposed, in the type of x, with FP32 sums.

    Both may be of eight bits, with a scale a row.
    """
    if isinstance(x, QuantizedTensor) or isinstance(weight, QuantizedTensor):
        (a, a_scales), (b, b_scales) = _codes(x), _codes(weight)
        return F.linear(a, b).mul_(a_scales).mul_(b_scales.T).to(x.dtype)
    if x.dtype == weight.dtype:
        return F.linear(x, weight)
    # FP16 weights: a row of length 1 gives products no larger than the weights' rows are long, so none overflows.
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-20)
    unit = torch.div(x, length, out=torch.empty_like(x, dtype=weight.dtype))
    return F.linear(unit, weight) * length


def launch(x: Operand, weight: Operand) -> Tensor:
    return main_loops.multiply(x, weight, Plain(), lambda: reference(x, weight))


def product_cost(_: object, x: Operand, weight: Operand, *__: object) -> Cost:
    return Cost(flop=2 * x.shape.numel() * weight.shape[0])


def product_operands(
    draw: Draw, tokens: int, depth: int, rows: int, size: float = 1, strided: bool = False
) -> tuple[Operand, ...]:
    if not draw.other:
        return draw.rows(tokens, depth, size=size, strided=strided), draw.weight(rows, depth)
    depth += -depth % 16
    dense = draw.rows(tokens, depth, size=size), draw.weight(rows, depth) * draw.factors(rows, 1)
    return tuple(QuantizedTensor(draw.other, x.shape, draw.dtype, *encode(x, draw.other)) for x in dense)


def product_case(name: str, tokens: int, depth: int, rows: int, size: float = 1, strided: bool = False) -> Case:
    def arguments(draw: Draw) -> tuple[object, ...]:
        return product_operands(draw, tokens, depth, rows, size, strided)

    return Case(name, arguments, large=tokens * depth * rows > 1 << 32, only=lambda v: size < 1e3 or beyond_fp16(v))


AWKWARD_PRODUCTS = (
    product_case("one token", 1, 8, 16),
    product_case("past every edge", 353, 200, 528),
    product_case("strided", 130, 448, 256, strided=True),
    product_case("beyond FP16", 40, 128, 144, size=1e5),
    product_case("several waves of shallow tiles", 2500, 72, 4400),
)

linear = Op(
    "linear",
    "the model's out and down projections",
    reference,
    launch,
    main_loops.projection_sources(Plain),
    cases=(
        product_case("out at 512x512", 1056, 3840, 3840),
        product_case("down at 1024x1024", 4128, 10240, 3840),
        *AWKWARD_PRODUCTS,
    ),
    plain=F.linear,
    cost=product_cost,
)
