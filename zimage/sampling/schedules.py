"""The noise levels that sampling passes through."""

import math
from collections.abc import Sequence

import torch


def get_schedule(steps: int, shift: float, levels: Sequence[float] = (), strength: float = 1) -> list[float]:
    """Returns one sigma more than the steps that run, down to 0. Any `levels` replace the evenly spaced ones.

    A `strength` below 1 keeps that share of the way, so the first step may be a part of one.
    """
    even = torch.linspace(1, 1 / steps, steps, dtype=torch.float32, device="cpu")
    unshifted = torch.cat([even.new_tensor(levels) if levels else even, even.new_zeros(1)])
    kept = round(steps * strength, 9)
    unshifted = unshifted[steps - math.ceil(kept) :]
    if kept % 1:
        unshifted[0] = torch.lerp(unshifted[1], unshifted[0], kept % 1)
    return list((shift * unshifted / (1 + (shift - 1) * unshifted)).tolist())
