"""Quantised tensors and models, in plain PyTorch on any device."""

from zimage.quant.layers import QuantizedLinear, quantize_model
from zimage.quant.tensor import MODES, QuantizedTensor, dequantize_tensor, from_blocks, quantize_tensor

__all__ = [
    "MODES",
    "QuantizedLinear",
    "QuantizedTensor",
    "dequantize_tensor",
    "from_blocks",
    "quantize_model",
    "quantize_tensor",
]
