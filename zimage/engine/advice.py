"""What the owner of a machine should hear before the first picture."""

import re

import torch

from zimage.cuda.card import OLDEST_SM, card, emulates_tensor_cores, is_amd, is_nvidia, why_no_kernels
from zimage.cuda.wake import driver_cuda_version


def why_gpu_unseen() -> str | None:
    """Explains an NVIDIA GPU that its driver can use, but torch cannot."""
    if torch.cuda.is_available() or (version := driver_cuda_version()) is None:
        return None
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    return (
        f"There is an NVIDIA GPU, but torch {torch.__version__} cannot use it: it is built for {built}, and the driver "
        f"runs CUDA up to {version[0]}.{version[1]}. Install a torch that suits it from pytorch.org/get-started, "
        "or each picture will take minutes on the CPU."
    )


def why_too_old_for_torch(device: torch.device) -> str | None:
    """torch calls such a card available, and fails only at its first kernel."""
    if not is_nvidia(device):
        return None
    oldest = min((int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()), default=0)
    if card(device).sm >= oldest:
        return None
    return (
        f"{card(device).name} is sm_{card(device).sm}, but torch {torch.__version__} has code only from sm_{oldest} "
        "on; install its cu126 build from pytorch.org/get-started, or use `device=cpu`"
    )


def why_slow(device: torch.device) -> str | None:
    """Explains a GPU that could run our kernels, but does not."""
    could = is_amd(device) or (is_nvidia(device) and card(device).sm >= OLDEST_SM)
    if could and (reason := why_no_kernels(device)):
        return f"The fused kernels are off, which is slower: {reason}."
    return None


def faster_mode(device: torch.device) -> str | None:
    if why_no_kernels(device) is None and "GeForce" in card(device).name and not emulates_tensor_cores(device):
        return "A GeForce multiplies eight bits several times faster than sixteen: try `quant=int8`."
    return None
