"""Puts LoRAs into a loaded network, and takes them out.

A weight is read from its file again, with the deltas added in FP32, and rounded once into its old place. So a step
costs no more, there is no second copy, and without deltas the old bits come back. A weight that stays compressed
cannot take a delta, and gets it each time that it is expanded.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.reading import Lora
from zimage.checkpoint.reader import Reader

ActiveLoras = tuple[tuple[Lora, float], ...]
# How each weight is read again, by name.
Refills = dict[str, Callable[[Reader], None]]


class Merger:
    def __init__(self, active: ActiveLoras = ()) -> None:
        self.stale: set[str] = set()
        self._choose(active)

    def _choose(self, active: ActiveLoras) -> None:
        deltas: dict[str, list[Delta]] = defaultdict(list)
        for lora, strength in active:
            for name, own in lora.deltas.items():
                deltas[name] += [replace(delta, scale=strength * delta.scale) for delta in own]
        self.active = active
        self.deltas = dict(deltas)
        self.on_device: dict[str, list[Delta]] = {}

    def holds(self, active: ActiveLoras) -> bool:
        return active == self.active and not self.stale

    def change(self, active: ActiveLoras, refills: Refills, device: torch.device) -> None:
        """If this is cut short, the next change mends what it left."""
        self.stale |= self.deltas.keys()
        self._choose(active)
        self.stale |= self.deltas.keys()
        with Reader(device) as reader:
            for name, refill in refills.items():
                if name in self.stale:
                    refill(reader)
        self.stale.clear()

    def add_to_expanded(self, name: str, weight: Tensor) -> None:
        if name in self.deltas:
            if name not in self.on_device:
                self.on_device[name] = [delta.to(weight.device, weight.dtype) for delta in self.deltas[name]]
            for delta in self.on_device[name]:
                delta.add_to(weight)
