"""Where a network's tensors come from."""

import math
import weakref

import torch
from torch import Tensor

ALIGNMENT = 512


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


def pin(buffer: Tensor, stream: torch.cuda.Stream) -> None:
    """Pins a tensor while it lives. torch's own pinned memory is rounded up to a power of two, and never freed."""
    runtime = torch.cuda.cudart()
    address = buffer.data_ptr()

    def unpin(_: torch.UntypedStorage) -> None:
        stream.synchronize()
        runtime.cudaHostUnregister(address)

    if int(runtime.cudaHostRegister(address, buffer.nbytes, 0)):
        raise MemoryError
    weakref.finalize(buffer, unpin, buffer.untyped_storage()).atexit = False
