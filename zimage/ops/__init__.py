"""The ops that the models are written in. Each runs its kernel where it can, and its PyTorch reference elsewhere."""

from zimage.ops.attention import attention
from zimage.ops.conv import conv
from zimage.ops.group_norm import group_norm
from zimage.ops.linear import activation_dtype, linear
from zimage.ops.op import OPS, current_policy, policy, trace
from zimage.ops.qk_norm_rope import Heads, qk_norm_rope
from zimage.ops.qkv_gemm import qkv_gemm
from zimage.ops.rms_affine import rms_affine
from zimage.ops.swiglu import swiglu
from zimage.ops.swiglu_gemm import swiglu_gemm

__all__ = [
    "OPS",
    "Heads",
    "activation_dtype",
    "attention",
    "conv",
    "current_policy",
    "group_norm",
    "linear",
    "policy",
    "qk_norm_rope",
    "qkv_gemm",
    "rms_affine",
    "swiglu",
    "swiglu_gemm",
    "trace",
]
