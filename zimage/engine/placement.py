"""Where a model runs: its device, its precision, and the memory that it may use."""

import functools
import math
from dataclasses import dataclass, replace

import torch

from zimage import devices
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.engine.room import Room
from zimage.errors import InputError
from zimage.loading.arithmetic import precision_for, usable_dtype, why_unavailable
from zimage.loading.planning import Plan, footprints, make_plan
from zimage.model.precision import Precision
from zimage.request.model import ModelSpec


@dataclass(frozen=True)
class Placement:
    checkpoint: Checkpoint
    spec: ModelSpec
    overflowed: bool = False
    """Whether this model has passed the range of fused FP16."""

    @functools.cached_property
    def device(self) -> torch.device:
        return devices.choose_device(self.spec.device)

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        if self.spec.dtype:
            return usable_dtype(self.device, devices.DTYPES[self.spec.dtype])
        return devices.default_dtype(self.device, functools.partial(self.weight_bytes, Precision(torch.float32)))

    @property
    def precision(self) -> Precision:
        precision = precision_for(self.device, self.dtype, self.attention == "int8")
        return replace(precision, fused_fp16=False) if self.activations else precision

    @property
    def activations(self) -> str | None:
        """It is "float32" for FP16 weights whose activations are kept out of FP16, on request or after an overflow."""
        is_wide = self.overflowed or self.spec.activations == "float32"
        return "float32" if is_wide and self.dtype == torch.float16 else None

    @property
    def attention(self) -> str | None:
        return None if self.spec.attention == "exact" else self.spec.attention

    @property
    def quant(self) -> str | None:
        return self.spec.quant_mode

    def moved(self, device: str | None, dtype: str | None) -> "Placement":
        return replace(self, spec=replace(self.spec, device=device or self.spec.device, dtype=dtype or self.spec.dtype))

    def weight_bytes(self, precision: Precision) -> int:
        return sum(part.total for part in footprints(self.checkpoint, precision, self.quant))

    def room(self) -> Room:
        """It must be measured before the weights are loaded."""
        return Room(self.device, (self.spec.max_vram or math.inf) * devices.GIB)

    def plan(self, pixels: int, room: float, sampled_pixels: int = 0) -> Plan:
        if reason := why_unavailable(self.quant, self.device):
            raise InputError(reason)
        host_room = devices.capacity(torch.device("cpu"))
        return make_plan(
            self.checkpoint, self.precision, self.quant, pixels, self.device, room, host_room, sampled_pixels
        )
