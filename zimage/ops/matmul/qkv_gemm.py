"""The joined q, k and v projections, with QK-norm and RoPE in the epilogue."""

import ctypes

from torch import Tensor

from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.op import Op, require
from zimage.ops.core.operands import Operand, tensors_in
from zimage.ops.matmul import main_loops
from zimage.ops.matmul.linear import fp16_case, linear, product_cost, product_operands
from zimage.ops.qk_norm_rope import Heads, qk_norm_rope, require_tables
from zimage.ops.qk_norm_rope import in_torch as qk_norm_rope_in_torch


class QkNormRope(main_loops.Epilogue):
    _fields_ = [
        ("weights", ctypes.c_void_p),
        ("rope", ctypes.c_void_p),
        ("q_width", ctypes.c_int),
        ("k_width", ctypes.c_int),
        ("eps", ctypes.c_float),
    ]
    op = "qkv_gemm"
    normalises = True


def _with_scaled_eps(heads: Heads, scale: float) -> Heads:
    """A norm gives the same result for `scale * x` as for x if its eps is multiplied by `scale ** 2`."""
    return heads._replace(eps=heads.eps * scale**2)


def reference(
    x: Operand, weight: Operand, norm_weights: Tensor, turns: Tensor, heads: Heads, scale: float = 1.0
) -> Tensor:
    """x: [tokens, depth]. weight: [heads.width, depth]. The rest is as in `qk_norm_rope`.

    The product is multiplied by `scale`. The norms undo that, so only v keeps it.
    """
    return qk_norm_rope(linear(x, weight, scale), norm_weights, turns, _with_scaled_eps(heads, scale))


def launch(
    x: Operand, weight: Operand, norm_weights: Tensor, turns: Tensor, heads: Heads, scale: float = 1.0
) -> Tensor:
    require(heads.dim == 128 and not heads.half_split, "the kernel is for heads of 128 whose RoPE pairs neighbours")
    require(weight.shape[0] == heads.width, "the shapes differ")
    require_tables(tensors_in(x)[0], norm_weights, turns, heads)
    widths = heads.queries * heads.dim, heads.keys * heads.dim
    epilogue = QkNormRope(norm_weights.data_ptr(), turns.data_ptr(), *widths, _with_scaled_eps(heads, scale).eps)
    return main_loops.multiply(
        x, weight, epilogue, lambda: reference(x, weight, norm_weights, turns, heads, scale), scale=scale
    )


def _in_torch(x: Tensor, weight: Tensor, norm_weights: Tensor, rope: Tensor, heads: Heads, scale: float = 1) -> Tensor:
    product = x @ weight.T
    return qk_norm_rope_in_torch(
        product if scale == 1 else scale * product, norm_weights, rope, _with_scaled_eps(heads, scale)
    )


def _case(name: str, tokens: int, depth: int, queries: int, keys: int, eps: float = 1e-5) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        heads = Heads(queries, keys, 128, eps)
        return (
            *product_operands(make, tokens, depth, heads.width),
            make.factors(256),
            make.rope(tokens, 128),
            heads,
        )

    return Case(name, arguments, large=depth > 1000)


qkv_gemm = Op(
    "qkv_gemm",
    "the q, k and v projections, with QK-norm and RoPE",
    reference,
    launch,
    main_loops.projection_sources(QkNormRope),
    cases=(
        _case("512x512", 1056, 3840, 30, 30),
        _case("1024x1024", 4128, 3840, 30, 30),
        _case("one token", 1, 64, 1, 1),
        _case("past every edge, large eps", 353, 712, 3, 1, eps=0.5),
        _case("several waves of shallow tiles", 2500, 72, 11, 11),
        fp16_case("scaled", lambda make: (*_case("", 40, 128, 2, 2, eps=0.5).arguments(make), 1 / 256)),
    ),
    in_torch=_in_torch,
    roundings=2,
    cost=product_cost,
)
