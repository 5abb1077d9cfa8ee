"""A model's files and, once they are needed, its weights on a device."""

import contextlib
import gc
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from zimage import devices
from zimage.checkpoint.checkpoint import Checkpoint, with_control_net
from zimage.checkpoint.lora.cache import LoraCache
from zimage.engine.networks import Networks, load_networks
from zimage.engine.placement import Placement
from zimage.engine.room import Room
from zimage.engine.runner import ModelRunner
from zimage.loading.merging import ActiveLoras
from zimage.loading.planning import Plan
from zimage.loading.streaming import Home
from zimage.notices import tell
from zimage.request.model import ModelSpec
from zimage.request.resolved import Resolved

USE_LESS_MEMORY = "free some memory, or try `quant=int8`, a lower `max_vram` or another `device`"


class Model:
    """Threads may share it, and then take turns."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self.checkpoint = checkpoint
        self.placement = Placement(checkpoint, spec)
        self.runner: ModelRunner | None = None
        self._room: Room  # It is measured before each loading.
        self.loras = LoraCache(checkpoint.transformer)
        self.lock = threading.RLock()
        self.is_for_one_command = False

    def plan(self, request: Resolved | None = None) -> Plan:
        """Returns the plan for a request. With none, it is the one in force, or that of the default size."""
        runner = self.runner
        if runner and not request:
            return runner.plan
        room = self._room.now(runner.plan.room) if runner else self.placement.room().now()
        if not request:
            return self.placement.plan(self.checkpoint.default_size**2, room)
        decoded = max(math.prod(each.size) for each in request.passes)
        sampled = max((each.tile**2 or math.prod(each.size) for each in request.passes if each.steps), default=0)
        return self.placement.plan(decoded, room, sampled)

    @contextlib.contextmanager
    def running(self, what: str, request: Resolved | None = None) -> Iterator[ModelRunner]:
        """Gives the loaded model to one thread, and explains any lack of memory."""
        with self.lock:
            runner = self.load(request)
            with devices.working(runner.device, what, "try a smaller size"):
                yield runner

    def load(self, request: Resolved | None = None) -> ModelRunner:
        """Returns the loaded model, with the request's plan and LoRAs if there is a request."""
        with self.lock, devices.working(self.placement.device, "loading the model", USE_LESS_MEMORY):
            if not self.runner:
                self._room = self.placement.room()
            plan = self.plan(request)
            devices.enforce_plan(self.placement.device)
            loras = cast(ActiveLoras, tuple((lora.source, lora.strength) for lora in request.loras) if request else ())
            if plan.streams and not (self.runner and plan.places_like(self.runner.plan)):
                tell(str(plan))
            if not self.runner:
                self.runner = self._read(plan, loras, list(request.prompts.values()) if request else [])
            self.runner.follow(plan)
            if request:
                self.runner.use_loras(loras)
            return self.runner

    def place(self, placement: Placement) -> None:
        """After a change the model is read from its files again, so no precision is lost on the way."""
        with self.lock:
            if (placement.device, placement.precision) != (self.placement.device, self.placement.precision):
                self.unload()
            self.placement = placement

    def replace_control_net(self, path: Path | None) -> None:
        """The other weights stay where they are."""
        with self.lock:
            self.checkpoint = with_control_net(self.checkpoint, path)
            spec = replace(self.placement.spec, control_net=path)
            self.placement = replace(self.placement, checkpoint=self.checkpoint, spec=spec)
            if runner := self.runner:
                self.runner = None  # After a failure here, the next picture loads everything.
                with devices.working(runner.device, "loading the ControlNet", USE_LESS_MEMORY):
                    runner.networks.replace_control(self.checkpoint.control)
                self.runner = ModelRunner(self.checkpoint, runner.networks)

    def unload(self) -> None:
        with self.lock:
            if self.runner:
                self.runner = None
                gc.collect()
                torch.cuda.empty_cache()

    def _read(self, plan: Plan, loras: ActiveLoras, prompts: Sequence[str]) -> ModelRunner:
        """The prompts are tokenized, and so checked, while the weights are on their way."""
        placement = self.placement
        # Pinning a streamed text encoder now spares a later prompt the wait. One command may have no later prompt.
        text_home = Home.HOST if placement.device.type == "cuda" and not self.is_for_one_command else Home.FILE

        def while_reading(networks: Networks) -> None:
            if placement.device.type == "cuda":
                ModelRunner(self.checkpoint, networks).warm_up()
            tokenizing.result()
            for prompt in prompts or [""]:
                self.checkpoint.tokenize(prompt)

        with ThreadPoolExecutor(1) as helper:
            tokenizing = helper.submit(self.checkpoint.tokenizer.prepare)
            helper.submit(lambda: self.checkpoint.fingerprints)  # The files may be gone by the first picture.
            networks = load_networks(
                self.checkpoint,
                plan,
                placement.device,
                placement.precision,
                placement.quant,
                loras,
                text_home,
                while_reading,
            )
        return ModelRunner(self.checkpoint, networks)
