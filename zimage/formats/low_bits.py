"""ComfyUI's formats of three to six bits, whose values stand for INT8 codes."""

from typing import NamedTuple

from torch import Tensor

# A row has all its values' low bits, and then all their high bits. Within a byte, the first value is lowest.
PLANES = {3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2)}


class LowBits(NamedTuple):
    """A value's INT8 code is its level times its group's scale, rounded."""

    data: Tensor
    """[rows, width * bits / 8] bytes."""
    levels: Tensor
    """[2 ** bits] in FP32."""
    group_scales: Tensor
    """[rows, groups] in FP8 or FP32."""
