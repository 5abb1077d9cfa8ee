"""Ops on torch tensors. Each runs its kernel where it can, and its PyTorch reference elsewhere: see docs/ops.md."""

from zimage.ops.add_dithered import add_dithered
from zimage.ops.attention import attention
from zimage.ops.attention_int8 import attention_int8
from zimage.ops.conv import conv
from zimage.ops.convert.low_bits import unpack_low_bits
from zimage.ops.convert.quantizers import dequantize, quantize
from zimage.ops.convert.rows import cpy, get_rows, set_rows
from zimage.ops.convert.svdquant import unpack_svdquant
from zimage.ops.core.policy import current_policy, policy, trace
from zimage.ops.core.registry import OPS
from zimage.ops.eight_bits import rms_affine_8bit, rotate_quantize
from zimage.ops.elementwise.binary import add, div, geglu, mul, reglu, sub, swiglu
from zimage.ops.elementwise.unary import (
    abs,
    ceil,
    elu,
    exp,
    expm1,
    floor,
    gelu,
    gelu_erf,
    gelu_quick,
    hardsigmoid,
    hardswish,
    neg,
    relu,
    round,
    scale,
    sgn,
    sigmoid,
    silu,
    softplus,
    step,
    tanh,
    trunc,
    xielu,
)
from zimage.ops.group_norm import group_norm
from zimage.ops.matmul.gemm import gemm
from zimage.ops.matmul.linear import linear
from zimage.ops.matmul.qkv_gemm import qkv_gemm
from zimage.ops.matmul.swiglu_gemm import swiglu_gemm
from zimage.ops.nag import nag
from zimage.ops.qk_norm_rope import Heads, qk_norm_rope
from zimage.ops.rms_affine import rms_affine
from zimage.ops.wide_attention import wide_attention

__all__ = [
    "OPS",
    "Heads",
    "abs",
    "add",
    "add_dithered",
    "attention",
    "attention_int8",
    "ceil",
    "conv",
    "cpy",
    "current_policy",
    "dequantize",
    "div",
    "elu",
    "exp",
    "expm1",
    "floor",
    "geglu",
    "gelu",
    "gelu_erf",
    "gelu_quick",
    "gemm",
    "get_rows",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "linear",
    "mul",
    "nag",
    "neg",
    "policy",
    "qk_norm_rope",
    "qkv_gemm",
    "quantize",
    "reglu",
    "relu",
    "rms_affine",
    "rms_affine_8bit",
    "rotate_quantize",
    "round",
    "scale",
    "set_rows",
    "sgn",
    "sigmoid",
    "silu",
    "softplus",
    "step",
    "sub",
    "swiglu",
    "swiglu_gemm",
    "tanh",
    "trace",
    "trunc",
    "unpack_low_bits",
    "unpack_svdquant",
    "wide_attention",
    "xielu",
]
