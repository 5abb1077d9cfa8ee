"""Where a network's tensors come from."""

import contextlib
import math
import weakref

import torch
from torch import Tensor

from zimage import devices
from zimage.checkpoint.reader import host_bytes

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


def pinned_as_cache(size: int, device: torch.device) -> Tensor:
    """These bytes only save time, so they leave much more to the system than those that a step needs."""
    if devices.available_host_bytes() - size < UNPINNED_SHARE * devices.capacity(torch.device("cpu")):
        raise PinningRefused
    return pinned(size, device)


def pinned(size: int, device: torch.device) -> Tensor:
    """Returns bytes that stay pinned while this tensor lives. A view of it does not keep them pinned.

    torch's own pinned memory is rounded up to a power of two, and never freed.
    """
    if devices.available_host_bytes() - size < MIN_UNPINNED_BYTES:
        raise PinningRefused
    buffer = host_bytes(size).zero_()  # Touching the pages on all cores is quicker than leaving it to the driver.
    if not _pin(buffer, device):
        raise PinningRefused

    def unpin(storage: torch.UntypedStorage) -> None:
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())

    weakref.finalize(buffer, unpin, buffer.untyped_storage()).atexit = False
    return buffer


def copied_to(device: torch.device, buffer: Tensor) -> Tensor:
    """Copies `host_bytes`. Pinning them for the one copy is quicker than the driver's copy through its own buffer."""
    is_pinned = device.type == "cuda" and _pin(buffer, device)
    try:
        return buffer.to(device)
    finally:
        if is_pinned:
            torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


def _pin(buffer: Tensor, device: torch.device) -> bool:
    if not int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(buffer), 0)):
        return True
    with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, after the next launch.
        torch.ones(1, device=device)
    return False
