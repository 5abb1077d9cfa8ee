"""Whether our kernels can run on a device, and what they need to know of it."""

import contextlib
import functools
import importlib.metadata
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from zimage.cuda import hip
from zimage.cuda.compiler import AMD, Target, nvrtc_version, target_for
from zimage.errors import InputError, KernelError

OLDEST_SM = 75
# The cards that a newer one can imitate, with the most shared memory that a block can have on each.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99}
# torch multiplies INT8 through hipBLASLt, which AMD builds only for these. The RX 5000 and 6000 are gfx10.
HIPBLASLT_ARCHITECTURES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
# Vega, the RX 5000 and 6000, and older AMD cards have no instructions for BF16.
AMD_WITHOUT_BF16 = ("gfx8", "gfx900", "gfx906", "gfx90c", "gfx10")
# The chips TU116 and TU117 are SM75 like an RTX 20, but have no tensor cores. Only a card's name tells them apart.
TURING_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX 16\d0|T(400|500|550|600|1000|1200|2000)|MX[45]50|CMP 30HX)\b")
_imitated_sm: int | None = None


@dataclass(frozen=True)
class Card:
    name: str
    sm: int
    multiprocessors: int
    imitated: bool = False
    gfx: str = ""
    """An AMD card's architecture, as in `Target`."""

    @property
    def architecture(self) -> str:
        return self.gfx.partition(":")[0] or f"sm_{self.sm}"

    @property
    def target(self) -> Target:
        if self.gfx:
            return Target(AMD, gfx=self.gfx)
        return Target(self.sm, ptx=True) if self.imitated else target_for(self.sm)


def card(device: torch.device) -> Card:
    return _card(device, _imitated_sm)


@functools.cache
def _card(device: torch.device, imitated_sm: int | None) -> Card:
    properties = torch.cuda.get_device_properties(device)
    if is_amd(device):  # torch gives an MI200 the version 9.0, which must not be taken for Hopper's.
        return Card(properties.name, AMD, properties.multi_processor_count, gfx=properties.gcnArchName)
    real = Card(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)
    if imitated_sm is None:
        return real
    if imitated_sm > real.sm:
        raise InputError(
            f"{real.name} is sm_{real.sm}, so it cannot run the code of sm_{imitated_sm}; name an older card"
        )
    return replace(real, name=f"{real.name} as sm_{imitated_sm}", sm=imitated_sm, imitated=True)


@contextlib.contextmanager
def imitating(sm: int | None) -> Iterator[None]:
    """Makes the whole process run an older card's code and paths, within that card's shared memory."""
    global _imitated_sm
    if sm and not (torch.cuda.is_available() and is_nvidia(torch.device("cuda"))):
        raise InputError(f"sm_{sm} can only be imitated on an NVIDIA GPU, and torch finds none; leave out --as-sm")
    before = _imitated_sm
    _imitated_sm = sm or before
    try:
        yield
    finally:
        _imitated_sm = before


def is_nvidia(device: torch.device) -> bool:
    """ROCm builds of torch call their devices "cuda" too."""
    return device.type == "cuda" and torch.version.cuda is not None and torch.version.hip is None


def is_amd(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is not None


def lacks_bf16(device: torch.device) -> bool:
    """On these cards, torch only emulates BF16 products, and its attention in BF16 holds all the scores at once."""
    if is_amd(device):
        return card(device).gfx.startswith(AMD_WITHOUT_BF16)
    return is_nvidia(device) and card(device).sm < 80


def emulates_tensor_cores(device: torch.device) -> bool:
    """A GTX 16 runs the tensor cores' instructions, but its FP32 products are several times faster."""
    return is_nvidia(device) and card(device).sm == 75 and bool(TURING_WITHOUT_TENSOR_CORES.search(card(device).name))


def has_int8_library(device: torch.device) -> bool:
    """Returns whether `torch._int_mm` runs on this GPU."""
    return is_nvidia(device) or card(device).gfx.startswith(HIPBLASLT_ARCHITECTURES)


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """Returns the reason why our kernels cannot run on the device, or None if they can."""
    if is_amd(device):
        return _why_no_hip()
    if device.type != "cuda":
        return f"{device.type} is not an NVIDIA or AMD GPU"
    if not is_nvidia(device):
        return "this torch is not built for NVIDIA or AMD"
    if card(device).sm < OLDEST_SM:
        return f"sm_{card(device).sm} is older than sm_{OLDEST_SM}"
    try:
        compiler = nvrtc_version()
    except (ImportError, RuntimeError, OSError) as error:
        return f"cuda-python or NVRTC is missing ({error})"
    from cuda.bindings import driver

    newest = driver.cuDriverGetVersion()[1] // 1000
    if compiler[0] > newest:
        return f"the driver runs CUDA {newest}, but NVRTC is of CUDA {compiler[0]}; install cuda-bindings=={newest}.*"
    return None


def _why_no_hip() -> str | None:
    try:
        hip.version()
    except (OSError, AttributeError, KernelError) as error:  # ctypes raises AttributeError for a missing function.
        return f"ROCm's runtime or hipRTC cannot be used ({error})"
    return None


def toolchain(device: torch.device) -> dict[str, str]:
    """Returns the versions of what compiles and loads the kernels, on a device that has them."""
    if is_amd(device):
        return {"hip": hip.version()}
    return {"cuda-bindings": importlib.metadata.version("cuda-bindings"), "nvrtc": ".".join(map(str, nvrtc_version()))}
