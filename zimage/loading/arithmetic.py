"""Which number types a device can compute in."""

import torch

from zimage import devices
from zimage.cuda.card import card, is_nvidia, why_no_kernels
from zimage.model.precision import Precision
from zimage.ops.core.launching import TENSOR_CORE_SM


def precision_for(device: torch.device, dtype: torch.dtype, int8_attention: bool) -> Precision:
    return Precision(dtype, dtype == torch.float16 and why_no_kernels(device) is None, int8_attention)


def why_unavailable(quant: str | None, device: torch.device) -> str | None:
    too_old = is_nvidia(device) and card(device).sm < TENSOR_CORE_SM[torch.float8_e4m3fn]
    if quant == "fp8" and (device.type == "mps" or too_old):
        return f"{devices.device_name(device)} has no FP8 arithmetic; try `quant=int8`, which is also more exact"
    return None
