"""The gate and up projections as one GEMM, with SwiGLU in its epilogue."""

import ctypes

from torch import Tensor

from zimage.ops import main_loops
from zimage.ops.linear import AWKWARD_PRODUCTS, linear, product_case
from zimage.ops.op import Op
from zimage.ops.swiglu import swiglu


class SwiGlu(main_loops.Epilogue):
    _fields_ = [("unused", ctypes.c_char)]  # An empty C++ struct has one byte.
    op = "swiglu_gemm"
    gated = True


def reference(x: Tensor, weight: Tensor) -> Tensor:
    """x: [tokens, depth]. weight: [2 * features, depth], the gate's rows first. The kernel rounds only once."""
    return swiglu(linear(x, weight))


def launch(x: Tensor, weight: Tensor) -> Tensor:
    return main_loops.multiply(x, weight, SwiGlu(), lambda: reference(x, weight))


swiglu_gemm = Op(
    "swiglu_gemm",
    reference,
    launch,
    main_loops.sources(SwiGlu),
    cases=(product_case("512x512", 1056, 3840, 20480), product_case("1024x1024", 4128, 3840, 20480), *AWKWARD_PRODUCTS),
)
