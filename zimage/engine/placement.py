"""Where a pipeline's model lives: its device, precision and memory plan, and the engine that is loaded for them."""

import functools
import gc
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zimage import devices, ops
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.cuda.card import card, is_nvidia
from zimage.engine.runner import Engine
from zimage.errors import InputError, NotEnoughMemoryError
from zimage.loading.networks import Networks, load_alone, load_networks
from zimage.loading.planning import Plan, decoding_bytes, footprints, make_plan
from zimage.model.vae import Decoder, Encoder
from zimage.ops.core.launching import EIGHT_BIT_SM
from zimage.pipeline.adapters import Active
from zimage.request.request import check_memory_options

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
        self._encoder: Encoder | None = None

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
        if old and pixels <= old.pixels and (self.engine or pixels):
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

    def load(self, prompts: Sequence[str], tokenize: Callable[[str], object], loras: Active) -> Engine:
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
                networks = load_networks(self.checkpoint, plan, device, dtype, self.quant, loras, meanwhile)
                self.engine = Engine(networks, plan, device, dtype)
            self._device = device
        if not self.engine.networks.merger.holds(loras):
            with devices.working(self.device, "changing the LoRAs", LIGHTER):
                self.engine.use_loras(loras)
        return self.engine

    def decode(self, latent: Tensor) -> Tensor:
        """The picture, [height, width, 3] in FP32 from 0 to 1."""
        assert self.engine
        pixels, vae = latent[0].numel() * self.checkpoint.vae.config.zoom**2, self.engine.networks.vae

        def run(decoder: Decoder, spare_bytes: float | None) -> Tensor:
            assert self.engine
            picture = decoder(latent.to(decoder.conv_in.weight.device), spare_bytes).float()
            return ops.scale(self.engine.finite(picture, "VAE"), 0.5, 0.5).clamp_(0, 1)

        try:
            return self._somehow(run, vae, self.checkpoint.vae, pixels)
        except MemoryError:
            failure = NotEnoughMemoryError(
                f"{self.device} ran out of memory while decoding; free some and give this error's `latents` to "
                "`pipe.decode`, or try a smaller size"
            )
            failure.latents = latent.cpu()[None]
            raise failure from None

    def encode(self, picture: Tensor, noise: Tensor | None = None) -> Tensor:
        assert self.engine
        part = self.checkpoint.vae_encoder
        self._encoder = self._encoder or load_alone(part, self.device, self.dtype)
        latent = self._somehow(
            lambda net, spare: net(picture, noise, spare), self._encoder, part, picture[..., 0].numel()
        )
        return self.engine.finite(latent.to(self.device), "VAE's encoder")

    def _somehow(self, run: Callable[[Any, float | None], Tensor], network: Any, part: Part, pixels: int) -> Tensor:
        """Runs half of the VAE at once, in strips, in thinner ones or on the CPU: the first that finds its memory."""
        assert self.engine
        spare = self.engine.plan.spare_bytes
        ways = [lambda: run(network, None)] * (decoding_bytes(self.checkpoint, pixels, self.dtype) <= spare)
        ways += lambda: run(network, spare), lambda: run(network, spare / 8)
        if self.device.type != "cpu":
            ways.append(lambda: run(load_alone(part, torch.device("cpu"), torch.float32), devices.GIB))
        for way in ways:
            try:
                return way()
            except (MemoryError, RuntimeError) as error:
                if not devices.is_out_of_memory(error):
                    raise
        raise MemoryError

    def _room(self) -> float:
        free = devices.capacity(self.device) * (1 if self.device.type == "cuda" else HOST_SHARE)
        return min(free, (self.max_vram or math.inf) * devices.GIB)

    def unload(self) -> None:
        if self.engine:
            self.engine = self._encoder = None
            gc.collect()
            torch.cuda.empty_cache()
