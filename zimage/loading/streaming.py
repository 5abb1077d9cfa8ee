"""Layers whose weights can be on the device, in main memory or in their file. They compute the same from each."""

import enum
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from zimage.checkpoint.reader import Reader
from zimage.loading.builder import Build, Builder
from zimage.loading.memory import Arena, memory_for, pinned
from zimage.loading.merging import Refills
from zimage.loading.pinned_copies import PinnedCopies
from zimage.loading.planning import SLOTS

Layer = Callable[..., Any]
# `zimage check` reads this, to name the block that an op belongs to.
running_layer: ContextVar["MovableLayer | None"] = ContextVar("running_layer", default=None)


class Home(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()
    FILE = enum.auto()


class MovableLayer:
    """At first its home is its file: between calls it takes no memory, but for the system's cache."""

    def __init__(self, name: str, builder: Builder, build: Build, size: int, copies: PinnedCopies) -> None:
        self.name, self.builder, self.build, self.size, self.copies = name, builder, build, size, copies
        self.release()

    def release(self) -> None:
        self.home = Home.FILE
        self.refills: Refills = {}
        self._layer: Layer | None = None
        self._bytes: Tensor | None = None
        """On a GPU or in pinned memory, the one allocation that has all its weights."""

    def save_copy(self) -> bool:
        """Returns whether it can come back from pinned memory once it has been released."""
        return self._bytes is not None and self.copies.save(self.name, self._bytes)

    def read_to_device(self, reader: Reader) -> None:
        self._layer, self._bytes = self._read(replace(self.builder, refills=self.refills), reader)
        self.home = Home.DEVICE

    def read_to_host(self, reader: Reader, prefetcher: "LayerPrefetcher | None") -> None:
        """With no prefetcher, each call begins with the copy. That suits a layer whose work would hide none of it."""
        weights = self.copies.buffer(self.name)
        if weights is None:
            weights = pinned(self.size, reader.device)
        is_filled = self.copies.get(self.name) is not None
        self.build(replace(self.builder, refills=self.refills).into(Arena(weights), None if is_filled else reader))
        if prefetcher:
            self._layer = prefetcher.add(self.name, self.builder, self.build, weights)
        else:
            self._layer = functools.partial(_copy_and_call, weights, self.builder, self.build)
        self.home, self._bytes = Home.HOST, weights

    def __call__(self, *arguments: Any) -> Any:
        if (layer := self._layer) is None:
            with Reader(self.builder.memory.device) as reader:
                layer, _ = self._read(self.builder, reader)
        token = running_layer.set(self)
        try:
            return layer(*arguments)
        finally:
            running_layer.reset(token)

    def _read(self, builder: Builder, reader: Reader) -> tuple[Layer, Tensor | None]:
        if (copy := self.copies.get(self.name)) is not None:
            weights = copy.to(reader.device, non_blocking=True)
            return self.build(builder.into(Arena(weights), None)), weights
        memory = memory_for(self.size, reader.device)
        return self.build(builder.into(memory, reader)), memory.buffer if isinstance(memory, Arena) else None


def _copy_and_call(weights: Tensor, builder: Builder, build: Build, *arguments: Any) -> Any:
    on_device = weights.to(builder.memory.device, non_blocking=True)
    return build(builder.into(Arena(on_device), None))(*arguments)


@dataclass
class _Slot:
    buffer: Tensor
    holds: str | None = None
    filled: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    free: torch.cuda.Event = field(default_factory=torch.cuda.Event)


@dataclass
class _PinnedLayer:
    weights: Tensor
    in_slots: list[Layer]
    """The layer as it is laid out in each slot."""


class LayerPrefetcher:
    """Layers in pinned memory. While one runs, a second stream copies those that followed it last time."""

    def __init__(self, device: torch.device, slot_bytes: int) -> None:
        self.device, self.slot_bytes = device, slot_bytes
        self.stream = torch.cuda.Stream(device)
        self.slots = [_Slot(torch.empty(slot_bytes, dtype=torch.uint8, device=device)) for _ in range(SLOTS)]
        for slot in self.slots:
            slot.buffer.record_stream(self.stream)
        self.pinned: dict[str, _PinnedLayer] = {}
        self.expect([])

    def add(self, name: str, builder: Builder, build: Build, weights: Tensor) -> Layer:
        self.pinned[name] = _PinnedLayer(
            weights, [build(builder.into(Arena(slot.buffer), None)) for slot in self.slots]
        )
        return functools.partial(self._call, name)

    def expect(self, names: list[str]) -> None:
        """Takes the order in which layers will probably be called, and drops any other that it holds."""
        self.pinned = {name: self.pinned[name] for name in names if name in self.pinned}
        self.followers = dict(zip(names, names[1:] + names[:1], strict=True))
        self.last: str | None = None
        self.forget()

    def forget(self) -> None:
        """Notes that the weights in main memory have changed."""
        for slot in self.slots:
            slot.holds = None

    def _call(self, name: str, *arguments: Any) -> Any:
        compute = torch.cuda.current_stream(self.device)
        if self.last:
            self.followers[self.last] = name
        self.last = name
        following = self.followers[name]
        place = self._fetch(name, keep=following)
        self._fetch(following, keep=name)
        compute.wait_event(self.slots[place].filled)
        try:
            result = self.pinned[name].in_slots[place](*arguments)
        finally:
            self.slots[place].free.record(compute)
        self._fetch(self.followers[following], keep=following)
        return result

    def _fetch(self, name: str, keep: str) -> int:
        """Returns the slot in which the layer is or will be, which is not that of the layer `keep`."""
        held = [slot.holds for slot in self.slots]
        if name in held:
            return held.index(name)
        place = next(place for place, holds in enumerate(held) if holds != keep)
        slot = self.slots[place]
        weights = self.pinned[name].weights
        self.stream.wait_event(slot.free)
        slot.holds = None
        with torch.cuda.stream(self.stream):
            slot.buffer[: len(weights)].copy_(weights, non_blocking=True)
        slot.filled.record(self.stream)
        slot.holds = name
        return place
