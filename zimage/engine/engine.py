"""One model on one device. Every front end draws through `resolve` and `generate`."""

import contextlib
import gc
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from PIL import Image
from torch import Tensor

from zimage import devices
from zimage.checkpoint.checkpoint import Checkpoint, open_checkpoint
from zimage.checkpoint.lora.cache import LoraCache
from zimage.engine.advice import why_gpu_unseen, why_slow
from zimage.engine.generate import generate
from zimage.engine.observers import Observer
from zimage.engine.pixels import to_pil
from zimage.engine.placement import Placement
from zimage.engine.resolving import resolve
from zimage.engine.runner import ModelRunner
from zimage.engine.sample import Overrides
from zimage.errors import NotFiniteError
from zimage.loading.merging import ActiveLoras
from zimage.loading.networks import Networks, load_networks
from zimage.loading.planning import Plan
from zimage.notices import tell, tell_once
from zimage.pictures.metadata import Record, info_entries, make_record
from zimage.request.folders import NamedFiles
from zimage.request.lora_tags import with_named_loras
from zimage.request.model import PLACEMENT_SETTINGS, ModelSpec
from zimage.request.request import Request, Resolved

USE_LESS_MEMORY = "free some memory, or try `quant=int8`, a lower `max_vram` or another `device`"


@dataclass(frozen=True)
class Generated:
    output: Tensor | Image.Image
    """The picture, as [height, width, 3] from 0 to 1 if it is a tensor, or else the latent that was asked for."""
    request: Resolved
    record: Record | None
    """There is none for a picture from embeddings, whose prompt is not known, or for one that was stopped early."""

    def to_pil(self) -> Image.Image:
        """Returns the picture with its record, and with its photo's colour profile, in its `info`, and nothing else."""
        image = to_pil(self.output)
        photo = self.request.init_image
        profile = photo and photo.image.info.get("icc_profile")
        image.info = {"icc_profile": profile} if profile else {}
        if self.record:
            image.info |= info_entries(self.record)
        return image


class Engine:
    """It reads no weights until they are needed. Threads may share it, and then take turns."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self.checkpoint = checkpoint
        self.placement = Placement(checkpoint, spec)
        self.runner: ModelRunner | None = None
        self._loras = LoraCache(checkpoint.transformer)
        self._lock = threading.RLock()

    @classmethod
    def open(cls, spec: ModelSpec) -> Self:
        """Finds and checks the model's files, and downloads those that are missing."""
        spec = spec.located()
        # News of the device should not wait for a download.
        if spec.device != "cpu" and (unseen := why_gpu_unseen()):
            tell_once(unseen)
        if slow := why_slow(devices.choose_device(spec.device)):
            tell_once(slow)
        checkpoint = open_checkpoint(spec)
        if checkpoint.variant_is_assumed:
            tell(
                f"Nothing says which model {checkpoint.name} is, so it is taken for Turbo. If not, give `variant=base`."
            )
        return cls(checkpoint, spec)

    def chooses_like(self, spec: ModelSpec) -> bool:
        """Returns whether the spec, given these files, would come to this variant, device and precision."""
        checkpoint, own = self.checkpoint, self.placement
        other = replace(own, spec=spec)
        alike = all(getattr(own, name) == getattr(other, name) for name in PLACEMENT_SETTINGS)
        return alike and (spec.variant or checkpoint.default_variant) == checkpoint.variant

    def resolve(self, request: Request, check_memory: bool = True) -> Resolved:
        """Refuses what the model or the device cannot do. Nothing is loaded or unloaded."""
        if models := self.placement.spec.models_dir:
            request = with_named_loras(request, NamedFiles.within(models, "loras"))
        resolved = resolve(request, self.checkpoint, self._loras.read)
        if check_memory:
            self.plan(resolved)
        return resolved

    def generate(
        self,
        request: Resolved,
        observer: Observer | None = None,
        overrides: Overrides | None = None,
        upcoming: Iterable[str] = (),
    ) -> Generated:
        """`upcoming` are the prompts of later pictures, which a text encoder that must be brought in encodes too."""
        overrides = overrides or Overrides()
        observer = observer or Observer()
        with self._lock:
            output = self._draw(request, observer, overrides, upcoming)
        from_text = overrides.prompt_embeds is None and overrides.negative_prompt_embeds is None
        return Generated(output, request, self.record(request) if from_text and not observer.wants_to_stop() else None)

    def record(self, request: Resolved) -> Record:
        placement = self.placement
        names = self.checkpoint.names | self.checkpoint.fingerprints
        if not request.control_image:
            names = {key: value for key, value in names.items() if not key.startswith("control_")}
        dtype = devices.dtype_name(placement.dtype)
        return make_record(
            request,
            **names,
            variant=self.checkpoint.variant,
            dtype=dtype,
            quant=placement.quant,
            attention=placement.attention,
        )

    def plan(self, request: Resolved | None = None) -> Plan:
        """Returns the plan for a request. With none, it is the one in force, or that of the default size."""
        runner = self.runner
        if runner and not request:
            return runner.plan
        pixels = math.prod(request.final_size) if request else self.checkpoint.default_size**2
        room = runner.plan.room if runner else self.placement.free_bytes()
        return self.placement.plan(pixels, room, request.hires_tile**2 if request else 0)

    @contextlib.contextmanager
    def running(self, what: str, request: Resolved | None = None) -> Iterator[ModelRunner]:
        """Gives the loaded model to one thread, and explains any lack of memory."""
        with self._lock:
            runner = self.load(request)
            with devices.working(runner.device, what, "try a smaller size"):
                yield runner

    def load(self, request: Resolved | None = None) -> ModelRunner:
        """Returns the loaded model, with the request's plan and LoRAs if there is a request."""
        with self._lock, devices.working(self.placement.device, "loading the model", USE_LESS_MEMORY):
            plan = self.plan(request)
            loras = cast(ActiveLoras, tuple((lora.source, lora.strength) for lora in request.loras) if request else ())
            if plan.streams and (not self.runner or self.runner.networks.must_move(plan)):
                tell(str(plan))
            if not self.runner:
                self.runner = self._read(plan, loras, request.prompts if request else [])
            self.runner.follow(plan)
            if request:
                self.runner.use_loras(loras)
            return self.runner

    def move(self, device: str | None, dtype: str | None) -> None:
        """After a change the model is read from its files again, so no precision is lost on the way."""
        with self._lock:
            old = self.placement
            new = self.placement.moved(device, dtype)
            if (new.device, new.dtype) != (old.device, old.dtype):
                self.unload()
            self.placement = new

    def unload(self) -> None:
        with self._lock:
            if self.runner:
                self.runner = None
                gc.collect()
                torch.cuda.empty_cache()

    def _draw(
        self, request: Resolved, observer: Observer, overrides: Overrides, upcoming: Iterable[str]
    ) -> Tensor | Image.Image:
        try:
            with self.running("drawing", request) as runner:
                if overrides.prompt_embeds is None:
                    runner.prompts.encode_ahead(request.prompts, upcoming)
                return generate(runner, request, observer, overrides)
        except NotFiniteError:
            if not self.placement.precision.fused_fp16:
                raise
        tell("The model passed FP16's range, so it is loaded again with FP32 activations, which are slower.")
        del runner
        self.unload()
        self.placement = replace(self.placement, overflowed=True)
        return self._draw(request, observer, overrides, upcoming)

    def _read(self, plan: Plan, loras: ActiveLoras, prompts: Sequence[str]) -> ModelRunner:
        """The prompts are tokenized, and so checked, while the weights are on their way."""
        placement = self.placement

        def meanwhile(networks: Networks) -> None:
            if placement.device.type == "cuda":
                ModelRunner(self.checkpoint, networks).warm_up()
            tokenizing.result()
            for prompt in prompts or [""]:
                self.checkpoint.tokenize(prompt)

        with ThreadPoolExecutor(1) as helper:
            tokenizing = helper.submit(self.checkpoint.tokenizer.prepare, prompts)
            helper.submit(lambda: self.checkpoint.fingerprints)  # The files may be gone by the first picture.
            networks = load_networks(
                self.checkpoint, plan, placement.device, placement.precision, placement.quant, loras, meanwhile
            )
        return ModelRunner(self.checkpoint, networks)
