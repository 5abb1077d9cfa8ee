"""What both hosts need: their LoRAs as ours, and a sampling loop that stays in step with the GPU."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from zimage.checkpoint.lora import keys
from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.reading import Lora, make_delta
from zimage.checkpoint.lora.scaling import Scaling
from zimage.checkpoint.part import Part
from zimage.cuda.card import why_no_kernels
from zimage.errors import CheckpointError
from zimage.loading.merging import ActiveLoras
from zimage.notices import tell_once


class Unsupported(Exception):
    """Only the host's own code can do what is asked. The message completes "zimage cannot run ..."."""


class Change(NamedTuple):
    """What one of the host's LoRAs does to one weight."""

    weight: str
    """Its name in the host's state dict."""
    factors: dict[str, Tensor]
    """They are named as in `keys.ROLES`. An "alpha" is divided by the rank."""
    strength: float = 1
    rows: tuple[int, int] | None = None
    """The first row and the number of rows, if it changes only some."""


def as_loras(changes: Iterable[Change], part: Part) -> ActiveLoras:
    targets = keys.targets(part)
    deltas: dict[str, list[Delta]] = defaultdict(list)
    for change in changes:
        name = change.weight.replace(".", "_")
        if name not in targets:
            raise Unsupported(f"a LoRA for {change.weight}")
        target = targets[name]
        if change.rows:
            target = target._replace(first_row=target.first_row + change.rows[0], rows=change.rows[1])
        factors = {role: factor.detach().cpu() for role, factor in change.factors.items()}
        try:
            delta = make_delta(name, factors, target, Scaling())
        except CheckpointError:
            raise Unsupported(f"this kind of LoRA for {change.weight}") from None
        deltas[target.tensor].append(replace(delta, scale=delta.scale * change.strength))
    return ((Lora("the host's LoRAs", dict(deltas)), 1.0),) if deltas else ()


def tell_if_no_kernels(device: torch.device) -> None:
    if reason := why_no_kernels(device):
        tell_once(f"zimage's kernels are off, since {reason}. Plain PyTorch runs in their place, which is no faster.")


class Pacer:
    """A step is queued far more quickly than it runs. Unchecked, a host's progress bar and Cancel would be ahead."""

    def __init__(self) -> None:
        self.previous: torch.cuda.Event | None = None

    def wait_for_previous_step(self, device: torch.device) -> None:
        """It is called once a step has been queued, so the GPU always has work."""
        if device.type == "cuda":
            previous, self.previous = self.previous, torch.cuda.current_stream(device).record_event()
            if previous:
                previous.synchronize()
