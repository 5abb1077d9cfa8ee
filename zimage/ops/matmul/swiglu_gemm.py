"""The gate and up projections as one GEMM, with SwiGLU in its epilogue."""

import torch.nn.functional as F
from torch import Tensor

from zimage.ops.core.op import Op
from zimage.ops.core.operands import Operand
from zimage.ops.elementwise.binary import swiglu
from zimage.ops.matmul import main_loops
from zimage.ops.matmul.linear import AWKWARD_PRODUCTS, linear, product_case, product_cost


class SwiGlu(main_loops.Epilogue):
    _fields_ = []
    op = "swiglu_gemm"
    gated = True


def reference(x: Operand, weight: Operand) -> Tensor:
    """x: [tokens, depth]. weight: [2 * features, depth], the gate's rows first. The kernel rounds only once."""
    return swiglu(linear(x, weight))


def launch(x: Operand, weight: Operand) -> Tensor:
    return main_loops.multiply(x, weight, SwiGlu(), lambda: reference(x, weight))


def _plain(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = F.linear(x, weight).chunk(2, dim=-1)
    return F.silu(gate) * up


swiglu_gemm = Op(
    "swiglu_gemm",
    "the gate and up projections, with SwiGLU",
    reference,
    launch,
    main_loops.projection_sources(SwiGlu),
    cases=(product_case("512x512", 1056, 3840, 20480), product_case("1024x1024", 4128, 3840, 20480), *AWKWARD_PRODUCTS),
    plain=_plain,
    roundings=5,
    cost=product_cost,
)
