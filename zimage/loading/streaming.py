"""Layers whose weights come to the device only for their call. They compute exactly what resident ones do."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zimage.checkpoint.reader import Reader
from zimage.loading.builder import Build, Builder
from zimage.loading.memory import Arena, memory_for, pin
from zimage.loading.planning import SLOTS


def from_file(builder: Builder, build: Build, size: int) -> Callable[..., Any]:
    """Between calls the layer takes no memory, but for the system's cache of its file."""
    part, quant, device, merger = builder.part, builder.quant, builder.memory.device, builder.merger

    def call(*arguments: Any) -> Any:
        with Reader(device) as reader:
            layer = build(Builder(part, quant, memory_for(size, device), reader, merger=merger))
        return layer(*arguments)

    return call


@dataclass
class _Slot:
    buffer: Tensor
    holds: int | None = None
    filled: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    free: torch.cuda.Event = field(default_factory=torch.cuda.Event)


@dataclass
class _Waiting:
    weights: Tensor
    layers: list[Callable[..., Any]]
    """Laid out in each slot."""
    follower: int


class Conveyor:
    """Layers in pinned memory. While one runs, a second stream copies those that followed it last time."""

    def __init__(self, device: torch.device, slot_bytes: int) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.slots = [_Slot(torch.empty(slot_bytes, dtype=torch.uint8, device=device)) for _ in range(SLOTS)]
        for slot in self.slots:
            slot.buffer.record_stream(self.stream)
        self.waiting: list[_Waiting] = []
        self.last: _Waiting | None = None

    def add(self, builder: Builder, build: Build, size: int) -> Callable[..., Any]:
        weights = torch.empty(size, dtype=torch.uint8, device="cpu")
        pin(weights, self.stream)
        build(builder.into(Arena(weights), builder.reader))
        layers = [build(builder.into(Arena(slot.buffer), None)) for slot in self.slots]
        self.waiting.append(_Waiting(weights, layers, len(self.waiting) + 1))
        return functools.partial(self._call, len(self.waiting) - 1)

    def forget(self) -> None:
        """The weights in main memory have changed."""
        for slot in self.slots:
            slot.holds = None

    def _call(self, index: int, *arguments: Any) -> Any:
        compute, waiting = torch.cuda.current_stream(self.device), self.waiting[index]
        if self.last:
            self.last.follower = index
        self.last, following = waiting, waiting.follower % len(self.waiting)
        place = self._fetch(index, keep=following)
        self._fetch(following, keep=index)
        compute.wait_event(self.slots[place].filled)
        try:
            result = waiting.layers[place](*arguments)
        finally:
            self.slots[place].free.record(compute)
        self._fetch(self.waiting[following].follower % len(self.waiting), keep=following)
        return result

    def _fetch(self, index: int, keep: int) -> int:
        """The slot in which the layer is or will be, which is not that of the layer `keep`."""
        held = [slot.holds for slot in self.slots]
        if index in held:
            return held.index(index)
        place = next(place for place, holds in enumerate(held) if holds != keep)
        slot, weights = self.slots[place], self.waiting[index].weights
        self.stream.wait_event(slot.free)
        slot.holds = None
        with torch.cuda.stream(self.stream):
            slot.buffer[: len(weights)].copy_(weights, non_blocking=True)
        slot.filled.record(self.stream)
        slot.holds = index
        return place
