"""Main memory that a GPU can copy from quickly.

torch's own pinned memory takes several times as long to make, is rounded up to a power of two, and is never freed.
"""

import contextlib
import mmap
import weakref

import numpy
import torch
from torch import Tensor


def host_bytes(size: int) -> Tensor:
    """Returns main memory in pages of its own. NumPy asks Linux for huge pages, which are quicker to fill and pin."""
    memory = numpy.empty(size + 2 * mmap.PAGESIZE, numpy.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    with torch.inference_mode(False):  # A host may be in that mode, whose tensors our threads could not write to.
        return torch.from_numpy(memory[start : start + size])


def pin(buffer: Tensor, device: torch.device) -> bool:
    """Pins `host_bytes` while that very tensor lives, which a view does not prolong. Returns False if it is refused."""

    def unpin(storage: torch.UntypedStorage) -> None:
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())

    if is_pinned := _register(buffer, device):
        weakref.finalize(buffer, unpin, buffer.untyped_storage()).atexit = False
    return is_pinned


def upload(buffer: Tensor, device: torch.device) -> Tensor:
    """Copies `host_bytes`. Pinning them for the one copy is quicker than the driver's copy through its own buffer."""
    is_pinned = device.type == "cuda" and _register(buffer, device)
    try:
        return buffer.to(device)
    finally:
        if is_pinned:
            torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


def _register(buffer: Tensor, device: torch.device) -> bool:
    if not int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(buffer), 0)):
        return True
    with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, after the next launch.
        torch.ones(1, device=device)
    return False
