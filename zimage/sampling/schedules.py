"""The noise levels that sampling passes through."""

from collections.abc import Sequence

import torch


def get_schedule(steps: int, shift: float, levels: Sequence[float] = ()) -> list[float]:
    """Returns one sigma more than the steps, down to 0. Any `levels` replace the evenly spaced ones."""
    even = torch.linspace(1, 1 / steps, steps, dtype=torch.float32, device="cpu")
    unshifted = even.new_tensor(levels) if levels else even
    return [*(shift * unshifted / (1 + (shift - 1) * unshifted)).tolist(), 0.0]
