"""Where a pipeline's model lives: its device, precision and memory plan, and the engine that is loaded for them."""

import functools
import gc
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from zimage import devices
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.cuda.card import card, is_nvidia
from zimage.engine import Engine
from zimage.errors import InputError
from zimage.loading.networks import Networks, load_networks, vae_on_cpu
from zimage.loading.planning import Plan, decoding_bytes, footprints, make_plan
from zimage.ops.launching import EIGHT_BIT_SM
from zimage.request import check_memory_options

LIGHTER = "free some memory, or try --quant int8, a lower --max-vram or another --device"
# Of main memory, what the system and other programs leave to us.
HOST_SHARE = 0.85


def why_not(quant: str | None, device: torch.device) -> str | None:
    if quant == "fp8" and (device.type == "mps" or (is_nvidia(device) and card(device).sm < EIGHT_BIT_SM[quant])):
        return f"{devices.device_name(device)} has no FP8 arithmetic; try int8, which is also more exact"
    return None


class Residence:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype | None, quant: str | None, max_vram: float | None
    ) -> None:
        check_memory_options(quant, max_vram)
        self.checkpoint, self.quant, self.max_vram = checkpoint, quant, max_vram
        self.engine: Engine | None = None
        self._asked_dtype = self._dtype = dtype
        self._device: torch.device | None = None
        self._plan: Plan | None = None

    @property
    def device(self) -> torch.device:
        return self._device or devices.choose_device()

    @property
    def dtype(self) -> torch.dtype:
        if self._dtype is None:
            self._dtype = devices.default_dtype(self.device, functools.partial(self.weight_bytes, torch.float32))
        return self._dtype

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return sum(part.total for part in footprints(self.checkpoint, dtype, self.quant))

    def move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self._asked_dtype = dtype or self._asked_dtype
        if device != self.device or dtype not in (None, self._dtype):
            self.unload()
            self._plan, self._dtype = None, self._asked_dtype
        self._device = device

    def plan(self, pixels: int = 0) -> Plan:
        """For pictures of so many pixels too. A larger picture than before may need the model loaded anew."""
        old = self._plan
        if old and self.engine and pixels <= old.pixels:
            return old
        device = self.device
        if reason := why_not(self.quant, device):
            raise InputError(reason)
        room = old.room if old and self.engine else self._room()
        pixels = pixels or (old.pixels if old else self.checkpoint.default_size**2)
        host = devices.capacity(torch.device("cpu"))
        plan = make_plan(self.checkpoint, self.dtype, self.quant, pixels, device, room, host)
        if old and self.engine and plan.resident_bytes >= old.resident_bytes:
            plan = replace(old, pixels=pixels)
        elif self.engine:
            self.unload()
        self._plan = plan
        return plan

    def load(self, prompts: Sequence[str], tokenize: Callable[[str], object]) -> Engine:
        if self.engine is None:
            device, dtype, plan = self.device, self.dtype, self.plan()
            if any(plan.away):
                print(plan, file=sys.stderr)

            def meanwhile(networks: Networks) -> None:
                if device.type == "cuda":
                    Engine(networks, plan, device, dtype).rehearse()
                preparing.result()
                for prompt in prompts or [""]:
                    tokenize(prompt)

            with ThreadPoolExecutor(1) as helper, devices.working(device, "loading the model", LIGHTER):
                preparing = helper.submit(self.checkpoint.tokenizer.prepare, prompts)
                networks = load_networks(self.checkpoint, plan, device, dtype, self.quant, meanwhile)
                self.engine = Engine(networks, plan, device, dtype)
            self._device = device
        return self.engine

    def decode(self, latent: Tensor) -> Tensor:
        assert self.engine
        pixels = latent[0].numel() * self.checkpoint.vae.config.zoom**2
        at_once = decoding_bytes(self.checkpoint, pixels, self.dtype) <= self.engine.plan.spare_bytes
        return self.engine.decode(latent, at_once, functools.partial(vae_on_cpu, self.checkpoint))

    def _room(self) -> float:
        free = devices.capacity(self.device) * (1 if self.device.type == "cuda" else HOST_SHARE)
        return min(free, (self.max_vram or math.inf) * devices.GIB)

    def unload(self) -> None:
        if self.engine:
            self.engine = None
            gc.collect()
            torch.cuda.empty_cache()
