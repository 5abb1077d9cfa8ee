"""Layers that leave the device for a while come back from pinned memory, with nothing read or converted again."""

from torch import Tensor

from zimage.loading.memory import PinningRefused, pinned_as_cache


class PinnedCopies:
    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._up_to_date: set[str] = set()

    def get(self, name: str) -> Tensor | None:
        return self._buffers[name] if name in self._up_to_date else None

    def buffer(self, name: str) -> Tensor | None:
        """Returns the layer's pinned memory, whatever is in it."""
        return self._buffers.get(name)

    def save(self, name: str, weights: Tensor) -> bool:
        """Takes a layer's bytes, on a GPU or already pinned. Returns whether there is now a copy."""
        if weights.is_cpu:
            self._buffers[name] = weights
        elif name not in self._up_to_date:
            try:
                if name not in self._buffers:
                    self._buffers[name] = pinned_as_cache(len(weights), weights.device)
            except PinningRefused:
                return False
            self._buffers[name].copy_(weights)
        self._up_to_date.add(name)
        return True

    def outdate(self) -> None:
        """Notes that the layers' weights have changed. The memory is kept, since pinning it is slow."""
        self._up_to_date.clear()

    def forget(self, name: str) -> None:
        self._buffers.pop(name, None)
        self._up_to_date.discard(name)
