"""A picture that is too large to decode at once, worked on a strip of rows at a time.

Each layer finishes the whole picture before the next begins. So a strip sees its true neighbours, GroupNorm sees the
whole picture's statistics, and there are no seams. What does not fit on the device waits in main memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zimage import ops

# The shares of the device's spare memory that a whole picture, and one strip in FP32, may take.
PICTURE_SHARE, STRIP_SHARE = 1 / 4, 1 / 16
MAX_STRIP_BYTES = 128 << 20


@dataclass(frozen=True)
class Strips:
    data: Tensor
    """[height, width, channels], on the device or in main memory."""
    device: torch.device
    spare_bytes: float
    moments: Tensor
    """[2, channels] in float64: each channel's mean, and its mean square."""
    pending: Callable[[Tensor], Tensor] = lambda x: x
    """A norm, applied to each strip as it is read."""

    @staticmethod
    def of(x: Tensor, device: torch.device, spare_bytes: float) -> "Strips":
        strips = Strips(x, device, spare_bytes, moments=torch.empty(0))
        sums = [_moments(strips.rows(start, end)) * (end - start) for start, end in strips._strips(x[0].numel())]
        return replace(strips, moments=torch.stack(sums).sum(0) / len(x))

    def odd_pixels(self) -> "Strips":
        return Strips.of(self.data[1::2, 1::2].contiguous(), self.device, self.spare_bytes)

    def rows(self, start: int, end: int) -> Tensor:
        rows = self.data[start:end]
        if rows.is_cpu and self.device.type == "cuda":
            rows = rows.pin_memory().to(self.device, non_blocking=True)
        return self.pending(rows.to(self.device))

    def group_norm(self, weight: Tensor, bias: Tensor, groups: int, eps: float) -> "Strips":
        """Applies GroupNorm and SiLU."""
        mean, square = self.moments.view(2, groups, -1).mean(-1).repeat_interleave(len(weight) // groups, 1)
        factor = weight * (square - mean**2 + eps).rsqrt().float().to(self.device)
        shift = bias - mean.float().to(self.device) * factor
        return replace(self, pending=lambda x: ops.silu(torch.addcmul(shift, x, factor)).to(x.dtype))

    def conv(self, weight: Tensor, bias: Tensor, residual: "Strips | None", enlarge: bool) -> "Strips":
        """If there is a residual, the result overwrites it."""
        height, width, _ = self.data.shape
        features, taps = weight.shape[:2]
        zoom = 2 if enlarge else 1
        shape = torch.Size([zoom * height, zoom * width, features])
        fits = shape.numel() * self.data.itemsize <= PICTURE_SHARE * self.spare_bytes
        out = residual.data if residual else self.data.new_empty(shape, device=self.device if fits else "cpu")
        moments = torch.zeros(2, features, dtype=torch.float64, device="cpu")
        for start, end in self._strips(max(self.data[0].numel(), zoom * out[0].numel())):
            top = max(0, start - taps // 2)
            bottom = min(height, end + taps // 2)
            y = ops.conv(self.rows(top, bottom), weight, bias, None, enlarge)[zoom * (start - top) : zoom * (end - top)]
            y = ops.add(y, residual.rows(start, end)) if residual else y
            # A copy that does not block goes through pinned memory, which is faster. `_moments` waits for it to end.
            arriving = y.to(out.device, non_blocking=y.is_cuda)
            moments += _moments(y) * (end - start) / height
            out[zoom * start : zoom * end] = arriving
        return Strips(out, self.device, self.spare_bytes, moments)

    def _strips(self, row_values: int) -> Iterator[tuple[int, int]]:
        """Returns the start and end of each strip, where one row needs room for `row_values` values."""
        step = max(1, int(min(STRIP_SHARE * self.spare_bytes, MAX_STRIP_BYTES)) // (4 * row_values))
        return ((start, min(start + step, len(self.data))) for start in range(0, len(self.data), step))


def _moments(x: Tensor) -> Tensor:
    variance, mean = torch.stack(torch.var_mean(x.float(), (0, 1), correction=0)).cpu().double()
    return torch.stack([mean, variance + mean**2])
