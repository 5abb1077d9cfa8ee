"""Quantised tensors and models, on any device."""

from zimage.formats.tensor import MODES, QuantizedTensor, from_blocks
from zimage.quant.layers import QuantizedLinear, quantize_model
from zimage.quant.tensor import dequantize_tensor, quantize_tensor

__all__ = [
    "MODES",
    "QuantizedLinear",
    "QuantizedTensor",
    "dequantize_tensor",
    "from_blocks",
    "quantize_model",
    "quantize_tensor",
]
