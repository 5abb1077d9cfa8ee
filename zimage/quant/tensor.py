"""Quantises and dequantises a tensor."""

from torch import Tensor

from zimage import ops
from zimage.formats.tensor import QuantizedTensor


def quantize_tensor(
    x: Tensor, mode: str = "int8", *, by: str | None = None, axis: int | None = None, group_size: int | None = None
) -> QuantizedTensor:
    """`int8` and `fp8` take a scale `by` "tensor", "channel" or "group". The other modes have fixed blocks.

    A channel is a row, or an index along `axis`. A group is `group_size` neighbours in a row.
    """
    return QuantizedTensor(mode, x.shape, x.dtype, *ops.quantize(x.detach(), mode, by, axis, group_size))


def dequantize_tensor(q: QuantizedTensor) -> Tensor:
    return ops.dequantize(q)
