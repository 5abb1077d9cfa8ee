"""Puts LoRAs into a loaded network, and takes them out.

A weight is read from its file again, with the deltas added in FP32, and rounded once into its old place. So a step
costs no more, there is no second copy, and without deltas the old bits come back. A weight that stays compressed
cannot take a delta, and gets it each time that it is expanded. A delta that is faint beside the weight's rounding step
is dithered, so that it keeps its effect.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from zimage.checkpoint.containers.stored import Stored
from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.reading import Lora
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.checkpoint.table import StoredTable
from zimage.formats.dither import faint_share, rounded_sum

ActiveLoras = tuple[tuple[Lora, float], ...]
# How each weight is read again, by name.
Refills = dict[str, Callable[[Reader], None]]
ROWS_AT_ONCE = 2048
SAMPLED_ROWS = 4


class Merger:
    """`part` is the transformer, whose weights a DoRA needs. With none, the merger is for a network without LoRAs."""

    def __init__(self, part: Part | None = None, device: torch.device | None = None, active: ActiveLoras = ()) -> None:
        self.part, self.device = part, device or torch.device("cpu")
        self.stale: set[str] = set()
        self._fitted = WeakKeyDictionary[Lora, dict[str, list[Delta]]]()
        self._choose(active)

    def _choose(self, active: ActiveLoras) -> None:
        deltas: dict[str, list[Delta]] = defaultdict(list)
        for lora, strength in active:
            if lora not in self._fitted:
                self._fitted[lora] = {name: self._fit(name, own) for name, own in lora.deltas.items()}
            for name, own in self._fitted[lora].items():
                deltas[name] += [replace(delta, strength=strength) for delta in own]
        self.active = active
        self.deltas = dict(deltas)
        self.on_device: dict[str, list[Delta]] = {}

    def _fit(self, name: str, deltas: list[Delta]) -> list[Delta]:
        """Returns the deltas with what they must know of their weight."""
        if not (self.part and self.part.stored):
            return deltas
        pieces = self.part.stored[name]
        if any(delta.magnitude is not None for delta in deltas):
            weight = torch.empty(sum(piece.count for piece in pieces), device=self.device).view(-1, pieces[0].shape[-1])
            with Reader(self.device) as reader:
                reader.read(pieces, weight)
            deltas = [delta if delta.magnitude is None else delta.fitted_to(weight) for delta in deltas]
        return [replace(delta, share=_sampled_share(delta, pieces)) for delta in deltas]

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
        if self._is_faint(name, dtype):
            return rounded_sum(rows, _with_deltas(rows, self.deltas[name], first_row), dtype, first_row)
        for delta in self.deltas[name]:
            delta.add_to(rows, first_row)
        return rows.to(dtype)

    def add_to_expanded(self, name: str, weight: Tensor) -> None:
        if name not in self.deltas:
            return
        faint = self._is_faint(name, weight.dtype)
        if name not in self.on_device:
            dtype = torch.float32 if faint else weight.dtype
            self.on_device[name] = [delta.to(weight.device, dtype) for delta in self.deltas[name]]
        if not faint:
            for delta in self.on_device[name]:
                delta.add_to(weight)
            return
        for index, rows in enumerate(weight.split(ROWS_AT_ONCE)):
            base, first = rows.float(), index * ROWS_AT_ONCE
            rows.copy_(rounded_sum(base, _with_deltas(base, self.on_device[name], first), rows.dtype, first))

    def _is_faint(self, name: str, dtype: torch.dtype) -> bool:
        """Dithering takes several times as long as a plain sum, so it is left to the weights that need it."""
        return any(abs(delta.strength) * delta.share < faint_share(dtype) for delta in self.deltas[name])


def _sampled_share(delta: Delta, pieces: list[Stored]) -> float:
    """Returns the delta's size over its weight's, in its first few rows. It is 0 for a weight that is no matrix."""
    row = delta.first_row
    for piece in pieces:
        if len(piece.shape) != 2:
            break
        if row < piece.shape[0]:
            base = StoredTable(piece, torch.float32)(list(range(row, min(row + SAMPLED_ROWS, piece.shape[0]))))
            return ((_with_deltas(base, [delta], delta.first_row) - base).norm() / base.norm()).nan_to_num(0).item()
        row -= piece.shape[0]
    return 0


def _with_deltas(rows: Tensor, deltas: list[Delta], first_row: int) -> Tensor:
    changed = rows.clone()
    for delta in deltas:
        delta.add_to(changed, first_row)
    return changed
