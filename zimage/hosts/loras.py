"""A host's LoRAs as ours."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from zimage.checkpoint.lora import keys
from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.reading import Lora, make_delta
from zimage.checkpoint.lora.scaling import Scaling
from zimage.checkpoint.part import Part
from zimage.errors import CheckpointError
from zimage.hosts.guest import Unsupported, fingerprint
from zimage.loading.merging import ActiveLoras


class Change(NamedTuple):
    """What one of the host's LoRAs does to one weight."""

    weight: str
    """Its name in the host's state dict."""
    factors: dict[str, Tensor]
    """They are named as in `keys.ROLES`. An "alpha" is divided by the rank."""
    strength: float = 1
    rows: tuple[int, int] | None = None
    """The first row and the number of rows, if it changes only some."""


class _Converted(NamedTuple):
    identity: object
    lora: Lora
    changes: list[Change]
    """The identity has their tensors' ids, which stay unique only while those live."""


class HostLoras:
    """A new strength gives the same `Lora` as before, so its factors need not go to the device again."""

    def __init__(self, transformer: Part) -> None:
        self.targets = keys.targets(transformer)
        self.latest: list[_Converted] = []

    def convert(self, changes: Iterable[Change]) -> ActiveLoras:
        """A host does not say which changes are from one file, so those of one strength make one LoRA."""
        by_strength: dict[float, list[Change]] = defaultdict(list)
        for change in changes:
            by_strength[float(change.strength)].append(change)
        self.latest = [self._converted(own) for own in by_strength.values()]
        return tuple((each.lora, strength) for each, strength in zip(self.latest, by_strength, strict=True))

    def _converted(self, changes: list[Change]) -> _Converted:
        identity = _identity(changes)
        known = next((each for each in self.latest if each.identity == identity), None)
        return known or _Converted(identity, self._as_lora(changes), changes)

    def _as_lora(self, changes: list[Change]) -> Lora:
        deltas: dict[str, list[Delta]] = defaultdict(list)
        for change in changes:
            name = change.weight.replace(".", "_")
            if name not in self.targets:
                raise Unsupported(f"a LoRA for {change.weight}")
            target = self.targets[name]
            if change.rows:
                target = target._replace(first_row=target.first_row + change.rows[0], rows=change.rows[1])
            factors = {role: factor.detach().cpu() for role, factor in change.factors.items()}
            try:
                deltas[target.tensor].append(make_delta(name, factors, target, Scaling()))
            except CheckpointError:
                raise Unsupported(f"this kind of LoRA for {change.weight}") from None
        return Lora("the host's LoRA", dict(deltas))


def _identity(changes: list[Change]) -> object:
    """An alpha is a new tensor each time, so it counts by its value."""
    places = [(change.weight, change.rows, *change.factors) for change in changes]
    factors = [pair for change in changes for pair in change.factors.items()]
    alphas = [tensor.tolist() for role, tensor in factors if role == "alpha"]
    return places, alphas, fingerprint([tensor for role, tensor in factors if role != "alpha"])
