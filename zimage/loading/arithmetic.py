"""Which number types a device can compute in."""

import torch

from zimage import devices
from zimage.cuda.card import card, emulates_tensor_cores, is_nvidia, lacks_bf16, why_no_kernels
from zimage.model.precision import Precision
from zimage.notices import tell_once
from zimage.ops.core.launching import TENSOR_CORE_SM


def usable_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Most programs ask for BF16 whatever the card, so one that lacks it gets FP16."""
    if dtype != torch.bfloat16 or not lacks_bf16(device):
        return dtype
    tell_once(f"{devices.device_name(device)} has no bfloat16, so the model runs in float16.")
    return torch.float16


def precision_for(device: torch.device, dtype: torch.dtype, int8_attention: bool) -> Precision:
    dtype = usable_dtype(device, dtype)
    has_fast_fp16 = why_no_kernels(device) is None and not emulates_tensor_cores(device)
    return Precision(dtype, dtype == torch.float16 and has_fast_fp16, int8_attention)


def why_unavailable(quant: str | None, device: torch.device) -> str | None:
    too_old = is_nvidia(device) and card(device).sm < TENSOR_CORE_SM[torch.float8_e4m3fn]
    if quant == "fp8" and (device.type == "mps" or too_old):
        return f"{devices.device_name(device)} has no FP8 arithmetic; try `quant=int8`, which is also more exact"
    return None
