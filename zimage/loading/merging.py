"""Puts LoRAs into a loaded network, and takes them out.

Each weight is made again from its plain values, with the deltas added and the sum rounded once, in its old place. So a
step costs no more, and without deltas the old bits come back. A weight that stays compressed cannot take a delta, and
gets it each time that it is expanded. A delta that is faint beside the weight's rounding step is dithered, so that it
keeps its effect.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from zimage import ops
from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.reading import Lora
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.formats.rotation import hadamard, rotate
from zimage.host_memory import upload

ActiveLoras = tuple[tuple[Lora, float], ...]
Deltas = dict[str, list[Delta]]
ROWS_AT_ONCE = 2048
SAMPLED_ROWS = 4


class Refill(NamedTuple):
    """How a weight is made again, and the type to which its stored values are first converted."""

    run: Callable[[Reader], None]
    dtype: torch.dtype


Refills = dict[str, Refill]


class Merger:
    """`part` is the transformer, whose weights a DoRA needs. With none, the merger is for a network without LoRAs."""

    def __init__(self, part: Part | None = None, device: torch.device | None = None, active: ActiveLoras = ()) -> None:
        self.part, self.device = part, device or torch.device("cpu")
        self.stale: set[str] = set()
        """The weights that do not hold the active LoRAs yet. If a change is cut short, the next one mends them."""
        self._fitted = WeakKeyDictionary[Lora, Deltas]()
        self._on_device = WeakKeyDictionary[Lora, Deltas]()
        self._rotations: dict[tuple[int, torch.dtype], Tensor] = {}
        self._activate(active)

    def holds(self, active: ActiveLoras) -> bool:
        return active == self.active and not self.stale

    def changes(self, name: str) -> bool:
        return name in self.deltas

    def choose(self, active: ActiveLoras, factor_bytes: float) -> None:
        """Marks the weights that must be made again. The factors go to the device if they fit into `factor_bytes`."""
        self.stale |= self.deltas.keys()
        needed = {lora for lora, _ in active}
        if _size(needed | set(self._on_device)) > factor_bytes:
            self._on_device.clear()
        if _size(needed) <= factor_bytes:
            for lora in needed - set(self._on_device):
                self._on_device[lora] = _moved(self._fit(lora), lora.content, self.device)
        self._activate(active)
        self.stale |= self.deltas.keys()

    @property
    def device_bytes(self) -> int:
        return _size(set(self._on_device))

    def free_device(self) -> None:
        if self._on_device:
            self._on_device.clear()
            self._gather()

    def merged(self, name: str, plain: Tensor, first_row: int) -> Tensor:
        """Returns some rows of a weight with their deltas, in the type of the plain rows."""
        if name not in self.deltas:
            return plain
        if plain.dtype == torch.float32:
            return _with_deltas(plain, self.deltas[name], first_row)
        change = self.change(name, lambda: plain, plain.shape, first_row, plain.dtype)
        return ops.add_dithered(change, plain, None, first_row)[0]

    def change(
        self, name: str, plain: Callable[[], Tensor], shape: tuple[int, ...], first_row: int, dtype: torch.dtype
    ) -> Tensor:
        """Returns what the deltas add to some rows of a weight of this type. Only a DoRA asks for the `plain` rows."""
        return _change(self.deltas[name], plain, shape, first_row, self._change_type(dtype), self.device)

    def rotated(self, change: Tensor, group: int) -> Tensor:
        """Making the matrix takes more launches than the rest of a weight's change, so it is kept."""
        key = group, change.dtype
        if key not in self._rotations:
            self._rotations[key] = hadamard(group, change.new_empty(0, device="cpu")).to(change.device)
        return rotate(change, group, self._rotations[key])

    def add_to_expanded(self, name: str, weight: Tensor) -> None:
        if name not in self.deltas:
            return
        if name not in self._for_expanding:
            is_faint = weight.dtype != torch.float32 and any(_is_faint(each, weight) for each in self.deltas[name])
            dtype = self._change_type(weight.dtype) if is_faint else weight.dtype
            self._for_expanding[name] = is_faint, [each.to(weight.device, dtype) for each in self.deltas[name]]
        is_faint, deltas = self._for_expanding[name]
        if not is_faint:  # This passes over the weight once, where dithering passes over it four times.
            for delta in deltas:
                delta.add_to(weight)
            return
        for index, rows in enumerate(weight.split(ROWS_AT_ONCE)):
            first = index * ROWS_AT_ONCE
            change = _change(deltas, rows.float, rows.shape, first, self._change_type(rows.dtype), rows.device)
            rows.copy_(ops.add_dithered(change, rows, None, first)[0])

    def _change_type(self, dtype: torch.dtype) -> torch.dtype:
        """BF16 has tensor cores and the range for any change. It rounds the change, which is small beside a weight."""
        return dtype if (dtype, self.device.type) == (torch.bfloat16, "cuda") else torch.float32

    def _activate(self, active: ActiveLoras) -> None:
        for lora, _ in active:
            self._fit(lora)
        self.active = active
        self._for_expanding: dict[str, tuple[bool, list[Delta]]] = {}
        self._gather()

    def _gather(self) -> None:
        deltas: Deltas = defaultdict(list)
        for lora, strength in self.active:
            for name, own in (self._on_device.get(lora) or self._fitted[lora]).items():
                deltas[name] += [replace(delta, strength=strength) for delta in own]
        self.deltas = dict(deltas)

    def _fit(self, lora: Lora) -> Deltas:
        if lora not in self._fitted:
            self._fitted[lora] = {name: self._with_gains(name, own) for name, own in lora.deltas.items()}
        return self._fitted[lora]

    def _with_gains(self, name: str, deltas: list[Delta]) -> list[Delta]:
        """A DoRA's gain depends on the whole weight."""
        if not (self.part and self.part.stored) or all(delta.magnitude is None for delta in deltas):
            return deltas
        pieces = self.part.stored[name]
        weight = torch.empty(sum(piece.count for piece in pieces), device=self.device).view(-1, pieces[0].shape[-1])
        with Reader(self.device) as reader:
            reader.read(pieces, weight)
        return [delta if delta.magnitude is None else delta.fitted_to(weight) for delta in deltas]


def _size(loras: set[Lora]) -> int:
    return sum(lora.nbytes for lora in loras)


def _moved(deltas: Deltas, content: Tensor | None, device: torch.device) -> Deltas:
    """Factors that are views of `content` go to the device in one copy, which is quicker than hundreds."""
    copy = None if content is None else upload(content, device)

    def moved(factor: Tensor) -> Tensor:
        if content is None or copy is None or factor.untyped_storage().data_ptr() != content.data_ptr():
            return factor.to(device)
        start = factor.data_ptr() - content.data_ptr()
        return copy[start : start + factor.nbytes].view(factor.dtype).view(factor.shape)

    return {
        name: [replace(delta, factors=tuple(map(moved, delta.factors))) for delta in own]
        for name, own in deltas.items()
    }


def _change(
    deltas: list[Delta],
    plain: Callable[[], Tensor],
    shape: tuple[int, ...],
    first_row: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    if any(delta.gain is not None for delta in deltas):
        rows = plain().float()
        return _with_deltas(rows, deltas, first_row).sub_(rows)
    change = torch.zeros(shape, dtype=dtype, device=device)
    for delta in deltas:
        delta.add_to(change, first_row)
    return change


def _is_faint(delta: Delta, weight: Tensor) -> bool:
    """Judges by the delta's first few rows."""
    rows = weight[delta.first_row : delta.first_row + min(delta.rows, SAMPLED_ROWS)].float()
    change = _with_deltas(rows, [delta], delta.first_row) - rows
    return bool(change.norm() < torch.finfo(weight.dtype).eps / 2 * rows.norm())


def _with_deltas(rows: Tensor, deltas: list[Delta], first_row: int) -> Tensor:
    changed = rows.clone()
    for delta in deltas:
        delta.add_to(changed, first_row)
    return changed
