"""The number types that a network computes in."""

from dataclasses import dataclass

import torch

# With this scale FP16 reaches 16 million, and still has more bits than BF16 for any value above 0.004.
FP16_SCALE = 2.0**-8


@dataclass(frozen=True)
class Precision:
    """With BF16 or FP32 weights, the activations have the same type.

    Z-Image's activations exceed FP16's range, so with FP16 weights they are FP32, unless `fused_fp16` is on. Then the
    residual stream and each branch's result are BF16, and the rest is FP16. Inside a branch, the values that no norm
    bounds are scaled down in one product's epilogue, and up again in the next one's.
    """

    weights: torch.dtype
    fused_fp16: bool = False
    int8_attention: bool = False

    @property
    def wide(self) -> torch.dtype:
        """The type of the small layers at a network's ends, where nothing keeps the values in FP16's range."""
        return torch.float32 if self.weights == torch.float16 else self.weights

    @property
    def stream(self) -> torch.dtype:
        return torch.bfloat16 if self.fused_fp16 else self.wide

    @property
    def inner(self) -> torch.dtype:
        """The type inside a block's branches, and in the VAE."""
        return torch.float16 if self.fused_fp16 else self.wide

    @property
    def scale(self) -> float:
        """The factor on v and on SwiGLU's result."""
        return FP16_SCALE if self.fused_fp16 else 1.0
