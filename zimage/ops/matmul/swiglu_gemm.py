"""The gate and up projections as one GEMM, with SwiGLU in its epilogue."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.ops.core.op import Op
from zimage.ops.core.operands import Operand
from zimage.ops.elementwise.binary import swiglu
from zimage.ops.matmul import main_loops
from zimage.ops.matmul.linear import AWKWARD_PRODUCTS, fp16_case, linear, product_case, product_cost, product_operands


class SwiGlu(main_loops.Epilogue):
    _fields_ = []
    op = "swiglu_gemm"
    gated = True


def reference(x: Operand, weight: Operand, scale: float = 1.0) -> Tensor:
    """x: [tokens, depth]. weight: [2 * features, depth], the gate's rows first. The result is multiplied by `scale`."""
    if scale == 1:
        return swiglu(linear(x, weight))
    return swiglu(linear(x, weight, dtype=torch.float32)).mul_(scale).to(x.dtype)


def launch(x: Operand, weight: Operand, scale: float = 1.0) -> Tensor:
    return main_loops.multiply(x, weight, SwiGlu(), lambda: reference(x, weight, scale), scale=scale)


def _in_torch(x: Tensor, weight: Tensor, scale: float = 1) -> Tensor:
    gate, up = F.linear(x, weight).chunk(2, dim=-1)
    return F.silu(gate) * up if scale == 1 else scale * F.silu(gate) * up


swiglu_gemm = Op(
    "swiglu_gemm",
    "the gate and up projections, with SwiGLU",
    reference,
    launch,
    main_loops.projection_sources(SwiGlu),
    cases=(
        product_case("512x512", 1056, 3840, 20480),
        product_case("1024x1024", 4128, 3840, 20480),
        *AWKWARD_PRODUCTS,
        fp16_case("scaled", lambda make: (*product_operands(make, 40, 128, 144, 100), 1 / 256)),
    ),
    in_torch=_in_torch,
    roundings=5,
    cost=product_cost,
)
