"""The three networks, as lists of op calls: no I/O and no device checks. Each works on one picture or prompt."""

from zimage import ops

# The ops that drawing a picture calls. Their kernels are compiled while the weights load.
PICTURE_OPS = (
    *(ops.rms_affine, ops.qkv_gemm, ops.attention, ops.linear, ops.swiglu_gemm, ops.conv, ops.group_norm),
    *(ops.qk_norm_rope, ops.swiglu, ops.silu, ops.add, ops.scale, ops.wide_attention),
)
EIGHT_BIT_OPS = ops.rms_affine_8bit, ops.rotate_quantize
