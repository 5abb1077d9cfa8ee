"""Where a network's tensors come from."""

import math

import torch
from torch import Tensor

from zimage import devices
from zimage.host_memory import host_bytes, pin

ALIGNMENT = 512
# Pinned memory cannot be swapped out, so this much is always left to the system and to the pictures.
MIN_UNPINNED_BYTES = 3 * devices.GIB
UNPINNED_SHARE = 1 / 3


class PinningRefused(Exception):
    """There is too little main memory, or the system limits how much can be pinned, as WSL and Docker do."""


class Memory:
    """A tensor at a time. On the meta device, that only counts the bytes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.used = 0

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start = self.used
        size = math.prod(shape) * dtype.itemsize
        self.used += size + -size % ALIGNMENT
        return self._at(start, size, shape, dtype)

    def _at(self, start: int, size: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


class Arena(Memory):
    """Views of one allocation. Hundreds of separate ones are slower, and each is rounded up."""

    def __init__(self, buffer: Tensor) -> None:
        super().__init__(buffer.device)
        self.buffer = buffer

    def _at(self, start: int, size: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.buffer[start : start + size].view(dtype).view(shape)


def memory_for(size: int, device: torch.device) -> Memory:
    return Arena(torch.empty(size, dtype=torch.uint8, device=device)) if device.type == "cuda" else Memory(device)


def has_room_for_cache(size: int) -> bool:
    """Pinned bytes that only save time leave much more to the system than those that a step needs."""
    return devices.available_host_bytes() - size >= UNPINNED_SHARE * devices.capacity(torch.device("cpu"))


def pinned_as_cache(size: int, device: torch.device) -> Tensor:
    if not has_room_for_cache(size):
        raise PinningRefused
    return pinned(size, device)


def pinned(size: int, device: torch.device) -> Tensor:
    """Returns bytes that stay pinned while this tensor lives. A view of it does not keep them pinned."""
    if devices.available_host_bytes() - size < MIN_UNPINNED_BYTES:
        raise PinningRefused
    buffer = host_bytes(size).zero_()  # Touching the pages on all cores is quicker than leaving it to the driver.
    if not pin(buffer, device):
        raise PinningRefused
    return buffer
