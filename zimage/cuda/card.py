"""Whether our kernels can run on a device, and what they need to know of it."""

import functools
from dataclasses import dataclass

import torch

from zimage.cuda.compiler import nvrtc_version

OLDEST_SM = 75


@dataclass(frozen=True)
class Card:
    name: str
    sm: int
    multiprocessors: int


@functools.cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)


def is_nvidia(device: torch.device) -> bool:
    """ROCm builds of torch call their devices "cuda" too."""
    return device.type == "cuda" and torch.version.cuda is not None and torch.version.hip is None


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    if not is_nvidia(device):
        return f"{device.type} is not an NVIDIA GPU" if device.type != "cuda" else "this torch is not built for NVIDIA"
    if card(device).sm < OLDEST_SM:
        return f"sm_{card(device).sm} is older than sm_{OLDEST_SM}"
    try:
        compiler = nvrtc_version()
    except (ImportError, RuntimeError, OSError) as error:
        return f"cuda-python or NVRTC is missing ({error})"
    from cuda.bindings import driver

    newest = driver.cuDriverGetVersion()[1] // 1000
    if compiler[0] > newest:
        return (
            f"the driver runs CUDA {newest}, but cuda-python is for CUDA {compiler[0]}; install cuda-python=={newest}.*"
        )
    return None
