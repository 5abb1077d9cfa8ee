"""Functions of two tensors: arithmetic with broadcasting, and the gated activations. Each is rounded once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.errors import InputError
from zimage.ops.core.cases import HUGE, Case, only_bf16
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import FLOATS
from zimage.ops.elementwise import pointwise
from zimage.ops.elementwise.unary import EDGES, Function, gelu_by_sigmoid, gelu_tanh, sources, widened

PAIRS = (
    Case("with a tail", lambda make: (make.noise(5003, size=50), make.noise(5003))),
    Case("edges", lambda make: (make.values(*EDGES)[:, None], make.values(*EDGES))),
    Case("a row", lambda make: (make.noise(3, 5, 136), make.noise(136))),
    Case("a column", lambda make: (make.noise(7, 136), make.noise(7, 1))),
    Case("both broadcast", lambda make: (make.noise(2, 1, 3, 1, 2, 9), make.noise(4, 1, 5, 1, 9))),
    Case("strided and transposed", lambda make: (make.noise(33, 80)[:, 8:48], make.noise(40, 33).T)),
    Case("mixed types", lambda make: (make.noise(4, 24), make.normal(24))),
    Case("a scalar", lambda make: (make.noise(4, 24), make.normal())),
    Case("empty", lambda make: (make.noise(0, 8), make.noise(1, 8))),
    Case("bulk", lambda make: (make.noise(*make.bulk), make.noise(*make.bulk)), large=True),
)
BULK_ROW = Case("bulk, a row", lambda make: (make.noise(*make.bulk), make.noise(make.bulk[1])), large=True)
HALVES = (
    Case("halves, saturated", lambda make: (make.rows(5, 512, size=50),)),
    Case("halves, strided", lambda make: (make.rows(2, 5, 4112, strided=True),)),
    Case("odd halves", lambda make: (make.rows(5, 14),)),
    Case("halves at 1024x1024", lambda make: (make.rows(4128, 20480),), large=True),
)


def _in_fp32(in_torch: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    result = in_torch(widened(x), widened(y))
    # As in torch, a tensor with no axes does not widen the type of one that has some.
    if x.ndim and not y.ndim:
        return result.to(x.dtype)
    if y.ndim and not x.ndim:
        return result.to(y.dtype)
    return result.to(torch.promote_types(x.dtype, y.dtype))


def _launch(formula: str, x: Tensor, y: Tensor) -> Tensor:
    require(isinstance(y, Tensor) and y.dtype in FLOATS, "the operands' types differ")
    if x.dtype != y.dtype:
        wide = _launch(formula, x.float(), y.float())
        return wide.to(torch.result_type(x, y))
    if x.shape != y.shape:
        x, y = torch.broadcast_tensors(x, y)
    return pointwise.apply(formula, x, y)


def _binary(
    name: str, formula: str, in_torch: Callable[[Tensor, Tensor], Tensor], *cases: Case
) -> Op[[Tensor, Tensor], Tensor]:
    def reference(x: Tensor, y: Tensor) -> Tensor:
        return _in_fp32(in_torch, x, y)

    def launch(x: Tensor, y: Tensor) -> Tensor:
        return _launch(formula, x, y)

    return Op(
        name, formula, reference, launch, sources(formula, 2), (*PAIRS, BULK_ROW, *cases), in_torch, judged_by="values"
    )


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    if not gate.ndim or gate.shape[-1] % 2:
        raise InputError(
            f"the rows of {list(gate.shape)} cannot be split into two halves; give the gate and `up` separately"
        )
    half = gate.shape[-1] // 2
    return gate[..., :half], gate[..., half:]


def _gated(name: str, activation: str, activate: Function, precise: Function | None = None) -> Op[..., Tensor]:
    formula = f"{activation}(x) * y"

    def in_torch(gate: Tensor, up: Tensor | None = None) -> Tensor:
        gate, up = _halves(gate, up)
        return activate(gate) * up

    def reference(gate: Tensor, up: Tensor | None = None) -> Tensor:
        return _in_fp32(lambda x, y: (precise or activate)(x) * y, *_halves(gate, up))

    def launch(gate: Tensor, up: Tensor | None = None) -> Tensor:
        return _launch(formula, *_halves(gate, up))

    summary = f"{activation}(gate) * up; with no `up`, each row's first half is the gate and its second half is up"
    cases = (*HALVES, *(case for case in PAIRS if case.name != "edges"))
    return Op(name, summary, reference, launch, sources(formula, 2), cases, in_torch, judged_by="values")


add = _binary(
    "add",
    "x + y",
    torch.add,
    Case("past 2^31", lambda make: (make.noise(*HUGE), make.noise(HUGE[1])), huge=True, only=only_bf16()),
    Case("past 2^31, odd", lambda make: (make.noise(HUGE[0], 1), make.noise(8193)), huge=True, only=only_bf16()),
)
sub = _binary("sub", "x - y", torch.sub)
mul = _binary("mul", "x * y", torch.mul)
div = _binary("div", "x / y", torch.div)

swiglu = _gated("swiglu", "silu", F.silu)
geglu = _gated("geglu", "gelu", gelu_tanh, gelu_by_sigmoid)
reglu = _gated("reglu", "relu", F.relu)
