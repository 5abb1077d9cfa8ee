"""Puts LoRAs into a loaded network, and takes them out.

A weight is read from its file again, with the deltas added in FP32, and rounded once into its old place. So a step
costs no more, there is no second copy, and without deltas the old bits come back. A weight that stays compressed
cannot take a delta, and gets it each time that it is expanded. A delta that is faint beside the weight's rounding step
is dithered, so that it keeps its effect.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.reading import Lora
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.formats.dither import is_faint, rounded_sum

ActiveLoras = tuple[tuple[Lora, float], ...]
# How each weight is read again, by name.
Refills = dict[str, Callable[[Reader], None]]
ROWS_AT_ONCE = 2048
SAMPLED_ROWS = 64


class Merger:
    """`part` is the transformer, whose weights a DoRA needs. With none, the merger is for a network without LoRAs."""

    def __init__(self, part: Part | None = None, device: torch.device | None = None, active: ActiveLoras = ()) -> None:
        self.part, self.device = part, device or torch.device("cpu")
        self.stale: set[str] = set()
        self._choose(active)

    def _choose(self, active: ActiveLoras) -> None:
        deltas: dict[str, list[Delta]] = defaultdict(list)
        for lora, strength in active:
            for name, own in lora.deltas.items():
                deltas[name] += [replace(delta, strength=strength) for delta in self._fitted(name, own)]
        self.active = active
        self.deltas = dict(deltas)
        self.on_device: dict[str, tuple[list[Delta], bool]] = {}

    def _fitted(self, name: str, deltas: list[Delta]) -> list[Delta]:
        if all(delta.magnitude is None for delta in deltas):
            return deltas
        assert self.part
        assert self.part.stored
        pieces = self.part.stored[name]
        weight = torch.empty(sum(piece.count for piece in pieces), device=self.device).view(-1, pieces[0].shape[-1])
        with Reader(self.device) as reader:
            reader.read(pieces, weight)
        return [delta if delta.magnitude is None else delta.fitted_to(weight) for delta in deltas]

    def changes(self, name: str) -> bool:
        return name in self.deltas

    def holds(self, active: ActiveLoras) -> bool:
        return active == self.active and not self.stale

    def change(self, active: ActiveLoras, refills: Refills) -> None:
        """If this is cut short, the next change mends what it left."""
        self.stale |= self.deltas.keys()
        self._choose(active)
        self.stale |= self.deltas.keys()
        with Reader(self.device) as reader:
            for name, refill in refills.items():
                if name in self.stale:
                    refill(reader)
        self.stale.clear()

    def merged(self, name: str, rows: Tensor, first_row: int, dtype: torch.dtype) -> Tensor:
        """Returns some FP32 rows of a weight with their deltas, in `dtype`."""
        return rounded_sum(rows, _with_deltas(rows, self.deltas[name], first_row), dtype, first_row)

    def add_to_expanded(self, name: str, weight: Tensor) -> None:
        if name not in self.deltas:
            return
        if name not in self.on_device:
            self.on_device[name] = self._ready(self.deltas[name], weight)
        deltas, faint = self.on_device[name]
        if not faint:
            for delta in deltas:
                delta.add_to(weight)
            return
        for index, rows in enumerate(weight.split(ROWS_AT_ONCE)):
            base, first = rows.float(), index * ROWS_AT_ONCE
            rows.copy_(rounded_sum(base, _with_deltas(base, deltas, first), rows.dtype, first))

    def _ready(self, deltas: list[Delta], weight: Tensor) -> tuple[list[Delta], bool]:
        """Returns the deltas on the device, and whether a sample of any shows it too faint for plain rounding."""
        faint = False
        for first in {delta.first_row for delta in deltas}:
            base = weight[first : first + SAMPLED_ROWS].float()
            change = _with_deltas(base, deltas, first) - base
            faint |= bool(is_faint(change.view(1, -1), base.view(1, -1), weight.dtype))
        return [delta.to(weight.device, torch.float32 if faint else weight.dtype) for delta in deltas], faint


def _with_deltas(rows: Tensor, deltas: list[Delta], first_row: int) -> Tensor:
    changed = rows.clone()
    for delta in deltas:
        delta.add_to(changed, first_row)
    return changed
