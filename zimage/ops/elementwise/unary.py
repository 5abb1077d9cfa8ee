"""Functions of one tensor. Each is declared by its formula in CUDA and in torch, and is rounded once."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.errors import InputError
from zimage.ops.core.cases import HUGE, Case, OperandMaker, only_bf16
from zimage.ops.core.op import Op
from zimage.ops.core.variants import FLOATS, Variant, wide
from zimage.ops.elementwise import pointwise

Function = Callable[[Tensor], Tensor]
EDGES = (0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -3, 1e-6, -1e-6, 20, 65504, -65504, math.inf, math.nan)
INPUTS: dict[str, Callable[[OperandMaker], Tensor]] = {
    "[10, 5, 4, 3]": lambda make: make.noise(3, 4, 5, 10),
    "[512, 16, 1, 1]": lambda make: make.noise(1, 1, 16, 512, size=3),
    "to 150, with a tail": lambda make: make.noise(5003, size=50),
    "edges": lambda make: make.values(*EDGES),
    "strided, with tails": lambda make: make.noise(3, 7, 144)[:, 1:6, 8:139],
    "unaligned": lambda make: make.noise(9, 300)[:, 1::2],
    "transposed": lambda make: make.noise(5, 6, 40).permute(2, 0, 1),
    "a scalar": lambda make: make.noise(),
    "empty": lambda make: make.noise(3, 0, 8),
}


def widened(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        given = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"an operand is {given}, but must be a tensor of floats; for a plain number, use ops.scale")
    return wide(x)


def sources(formula: str, operands: int) -> dict[Variant, tuple[pointwise.Source, ...]]:
    return {Variant(dtype): (pointwise.source(formula, operands, dtype, dtype),) for dtype in FLOATS}


def _cases(*numbers: float) -> tuple[Case, ...]:
    def case(name: str, x: Callable[[OperandMaker], Tensor], large: bool = False) -> Case:
        return Case(name, lambda make: (x(make), *numbers), large)

    return *(case(*named) for named in INPUTS.items()), case("bulk", lambda make: make.noise(*make.bulk), large=True)


def _unary(
    name: str, summary: str, formula: str, in_torch: Function, *cases: Case, precise: Function | None = None
) -> Op[[Tensor], Tensor]:
    """`precise` takes the place of `in_torch` as the reference, where torch's own op loses digits in FP32."""

    def reference(x: Tensor) -> Tensor:
        return (precise or in_torch)(widened(x)).to(x.dtype)

    def launch(x: Tensor) -> Tensor:
        return pointwise.apply(formula, x)

    return Op(name, summary, reference, launch, sources(formula, 1), (*_cases(), *cases), in_torch, judged_by="values")


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gelu_by_sigmoid(x: Tensor) -> Tensor:
    """This is `gelu_tanh`, without the cancellation in 1 + tanh."""
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()


def _gelu_by_erfc(x: Tensor) -> Tensor:
    return x / 2 * (x * -math.sqrt(0.5)).erfc()


_huge = Case("past 2^31", lambda make: (make.noise(HUGE[0] * HUGE[1] + 5),), huge=True, only=only_bf16())

silu = _unary("silu", "x * sigmoid(x)", "silu(x)", F.silu)
gelu = _unary("gelu", "GELU, by tanh", "gelu(x)", gelu_tanh, precise=gelu_by_sigmoid)
gelu_erf = _unary("gelu_erf", "GELU, by erf", "gelu_erf(x)", F.gelu, precise=_gelu_by_erfc)
gelu_quick = _unary("gelu_quick", "x * sigmoid(1.702 x)", "gated(x, 1.702f * x)", lambda x: x * (1.702 * x).sigmoid())
relu = _unary("relu", "max(x, 0)", "relu(x)", F.relu)
elu = _unary("elu", "x above 0, else exp(x) - 1", "x > 0 ? x : expm1_of(x)", F.elu)
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x))", "gated(1, x)", torch.sigmoid)
hardsigmoid = _unary("hardsigmoid", "(x + 3) / 6, clamped to [0, 1]", "hardsigmoid(x)", F.hardsigmoid)
hardswish = _unary("hardswish", "x * hardsigmoid(x)", "x * hardsigmoid(x)", F.hardswish)
softplus = _unary("softplus", "log(1 + exp(x))", "softplus(x)", F.softplus)
tanh = _unary("tanh", "the hyperbolic tangent", "tanhf(x)", torch.tanh)
exp = _unary("exp", "e to the x", "expf(x)", torch.exp)
expm1 = _unary("expm1", "exp(x) - 1", "expm1_of(x)", torch.expm1)
abs = _unary("abs", "the absolute value of x", "fabsf(x)", torch.abs)
neg = _unary("neg", "-x", "-x", torch.neg, _huge)
sgn = _unary("sgn", "-1, 0 or 1", "x > 0 ? 1.f : x < 0 ? -1.f : 0.f", torch.sign)
step = _unary("step", "1 above 0, else 0", "x > 0 ? 1.f : 0.f", lambda x: (x > 0).to(x.dtype))
floor = _unary("floor", "rounds down", "floorf(x)", torch.floor)
ceil = _unary("ceil", "rounds up", "ceilf(x)", torch.ceil)
round = _unary("round", "rounds to nearest, ties to even as in torch", "rintf(x)", torch.round)
trunc = _unary("trunc", "rounds towards 0", "truncf(x)", torch.trunc)

XIELU = "x > 0 ? b * x * x + c * x : a * (expm1_of(fminf(x, d)) - x) + c * x"


def _xielu_in_torch(x: Tensor, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Tensor:
    return torch.where(x > 0, alpha_p * x * x + beta * x, alpha_n * (x.clamp(max=eps).expm1() - x) + beta * x)


def _xielu(x: Tensor, alpha_n: float = 0.8, alpha_p: float = 0.8, beta: float = 0.5, eps: float = -1e-6) -> Tensor:
    return _xielu_in_torch(widened(x), alpha_n, alpha_p, beta, eps).to(x.dtype)


def _launch_xielu(
    x: Tensor, alpha_n: float = 0.8, alpha_p: float = 0.8, beta: float = 0.5, eps: float = -1e-6
) -> Tensor:
    return pointwise.apply(XIELU, x, numbers=(alpha_n, alpha_p, beta, eps))


xielu = Op(
    "xielu",
    "alpha_p * x^2 + beta * x above 0, else alpha_n * (expm1(min(x, eps)) - x) + beta * x",
    _xielu,
    _launch_xielu,
    sources(XIELU, 1),
    _cases(4, 20, 0.5, -0.25),
    _xielu_in_torch,
    judged_by="values",
)

SCALE = "rounded_product(x, a) + b"


def _scale_in_torch(x: Tensor, factor: float, bias: float) -> Tensor:
    return x * factor + bias


def _scale(x: Tensor, factor: float, bias: float = 0.0) -> Tensor:
    return _scale_in_torch(widened(x), factor, bias).to(x.dtype)


def _launch_scale(x: Tensor, factor: float, bias: float = 0.0) -> Tensor:
    return pointwise.apply(SCALE, x, numbers=(factor, bias))


scale = Op(
    "scale",
    "x * factor + bias",
    _scale,
    _launch_scale,
    sources(SCALE, 1),
    _cases(-1.7, 0.3),
    _scale_in_torch,
    judged_by="values",
)
