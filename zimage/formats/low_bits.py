"""ComfyUI's formats of three to six bits, whose values stand for INT8 codes."""

from typing import NamedTuple

from torch import Tensor

# For each width of a value, its (low, high) bits. A row holds the low bits of all its values, and then their high
# bits. Within a byte, earlier values take the lower bits.
PLANES = {3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2)}


class LowBits(NamedTuple):
    """A value's INT8 code is its level times its group's scale, rounded."""

    data: Tensor
    """[rows, width * bits / 8] bytes."""
    levels: Tensor
    """[2 ** bits] in FP32."""
    group_scales: Tensor
    """[rows, groups] in FP8 or FP32."""
