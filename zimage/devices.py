"""Which device and precision to use, and whether the work fits there."""

import contextlib
import math
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

from zimage.cuda.card import card, lacks_bf16
from zimage.errors import InputError, NotEnoughMemoryError, is_out_of_memory

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
GIB = 1 << 30
# What cuBLAS, cuDNN and loaded kernels take outside torch's allocator.
LIBRARY_BYTES = 256 << 20
# A smaller change of a card's free memory moves no weights. The libraries' memory, which comes late, stays below it.
LEAST_CHANGE = 2 * LIBRARY_BYTES
# On Windows the desktop shares the card too, and the driver starts to spill before the card is full.
WINDOWS_RESERVED_BYTES = 700 << 20
# For each card that `take_charge` was given and whose driver spills, the most that the user allows there.
_own_limits: dict[torch.device, float] = {}


def choose_device(name: str | int | torch.device | None = None) -> torch.device:
    """Returns the named device, if it is there; with no name, the best one present."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if isinstance(name, int) else name)
    except RuntimeError:
        raise InputError(f"device {name!r} is not one that torch knows; try cuda, cuda:1, mps or cpu") from None
    if device.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "is_available") or not backend.is_available():
        raise InputError(
            f"device {name} is not available: torch {torch.__version__} finds no such GPU; try `device=cpu`"
        )
    if (device.index or 0) >= (count := backend.device_count()):
        raise InputError(f"device {name} is not there, as torch finds {count}; try {device.type}:0")
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def default_dtype(device: torch.device, float32_bytes: Callable[[], int]) -> torch.dtype:
    if device.type == "cpu":
        # Most CPUs only emulate 16-bit arithmetic, so it is for models that would not fit otherwise.
        return torch.float32 if float32_bytes() < 0.8 * capacity(device) else torch.bfloat16
    if lacks_bf16(device):
        return torch.float16
    if device.type == "mps" and not torch.backends.mps.is_macos_or_newer(14, 0):
        return torch.float16
    return torch.bfloat16


def device_name(device: torch.device) -> str:
    return card(device).name if device.type == "cuda" else device.type.upper()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        getattr(torch, device.type).synchronize()


def capacity(device: torch.device) -> float:
    """Returns the bytes that this process could still get on a GPU; in main memory, all there are."""
    if device.type == "cuda":
        return min(left_by_others(device), allocator_limit(device)) - torch.cuda.memory_allocated(device)
    if device.type not in ("cpu", "mps"):
        return math.inf
    return min(psutil.virtual_memory().total, _container_limit())


def left_by_others(gpu: torch.device) -> float:
    """Returns the bytes that torch's allocator holds or could get, beside other programs and the libraries."""
    free = torch.cuda.mem_get_info(gpu)[0]
    if torch.cuda.get_device_properties(gpu).is_integrated:  # CUDA counts the page cache as used.
        free = max(free, int(available_host_bytes()))
    return free + torch.cuda.memory_reserved(gpu) - (WINDOWS_RESERVED_BYTES if driver_spills() else LIBRARY_BYTES)


def allocator_limit(gpu: torch.device) -> float:
    """Returns the limit that the user or the host program has set, and not one that `enforce_plan` has."""
    if gpu in _own_limits:
        return _own_limits[gpu]
    return torch.cuda.get_per_process_memory_fraction(gpu) * torch.cuda.mem_get_info(gpu)[1]


def driver_spills() -> bool:
    """On Windows and in WSL, what does not fit on the card goes to main memory: no error, but many times slower."""
    return platform.system() == "Windows" or "microsoft" in platform.release().lower()


def available_host_bytes() -> float:
    return min(psutil.virtual_memory().available, _container_limit() - psutil.Process().memory_info().rss)


def _container_limit() -> float:
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return math.inf


def cap_memory(device: torch.device, gibibytes: float) -> None:
    if device.type == "cuda":
        share = gibibytes * GIB / torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device)


def take_charge(device: torch.device, max_gibibytes: float | None) -> None:
    """Lets zimage limit torch's allocator. The limit binds the whole process, so that must be zimage's own."""
    if max_gibibytes:
        cap_memory(device, max_gibibytes)
    if device.type == "cuda" and driver_spills():
        _own_limits[device] = (max_gibibytes or math.inf) * GIB


def enforce_plan(device: torch.device) -> None:
    """Where the driver would spill, torch instead frees its cache, and then raises an error that has a remedy."""
    if device in _own_limits:
        cap_memory(device, max(0, min(left_by_others(device), _own_limits[device])) / GIB)


@contextlib.contextmanager
def working(device: torch.device, what: str, way_out: str) -> Iterator[None]:
    """Work that the caller's autograd and autocast modes do not reach, and whose lack of memory is explained."""
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    except NotEnoughMemoryError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise NotEnoughMemoryError(f"{device} ran out of memory while {what}; {way_out}") from None
