"""One model on one device. Every front end checks a request with `prepare`, and draws with `generate_many`."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from zimage import devices
from zimage.checkpoint.checkpoint import Checkpoint, open_checkpoint, random_checkpoint
from zimage.checkpoint.lora.reading import Lora, from_tensors, read_lora
from zimage.engine.advice import why_gpu_unseen, why_slow, why_too_old_for_torch
from zimage.engine.description import Description, describe
from zimage.engine.generate import generate
from zimage.engine.generated import Generated
from zimage.engine.model import Model
from zimage.engine.observers import Observer
from zimage.engine.pixels import to_pil
from zimage.engine.resolving import resolve
from zimage.engine.sample import Overrides
from zimage.errors import CheckpointError, InputError, NotFiniteError
from zimage.loading.planning import Plan
from zimage.notices import tell, tell_of_no_effect, tell_once
from zimage.pictures.metadata import Record, make_record
from zimage.request.model import PLACEMENT_SETTINGS, ModelSpec
from zimage.request.request import Request
from zimage.request.resolved import Resolved

log = logging.getLogger("zimage")


class Engine:
    """It reads no weights until they are needed. Threads may share it, and then take turns."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._model = Model(checkpoint, spec)

    @classmethod
    def open(cls, spec: ModelSpec) -> Self:
        """Finds and checks the model's files, and downloads those that are missing."""
        spec = spec.located()
        # News of the device should not wait for a download.
        if spec.device != "cpu" and (unseen := why_gpu_unseen()):
            tell_once(unseen)
        device = devices.choose_device(spec.device)
        if too_old := why_too_old_for_torch(device):
            raise InputError(too_old)
        if slow := why_slow(device):
            tell_once(slow)
        engine = cls(open_checkpoint(spec), spec)
        engine.tell_assumptions()
        return engine

    @classmethod
    def with_random_weights(cls, spec: ModelSpec) -> Self:
        """Returns a model of the published sizes that needs no files, for timing."""
        return cls(random_checkpoint(), spec)

    @property
    def description(self) -> Description:
        return describe(self._model.placement)

    def tell_assumptions(self) -> None:
        checkpoint = self._model.checkpoint
        if checkpoint.variant_is_assumed:
            tell(
                f"Nothing says which model {checkpoint.name} is, so it is taken for Turbo. If not, give `variant=base`."
            )

    # Checking and drawing

    def prepare(self, request: Request, *, check_memory: bool = True, whole_steps: bool = False) -> Resolved:
        """Refuses what cannot be drawn, and says which settings have no effect. Nothing is loaded or unloaded.

        `whole_steps` rounds the strengths up, as diffusers does.
        """
        resolved = resolve(request, self._model.checkpoint, self._model.loras.read, whole_steps)
        if check_memory:
            self._model.plan(resolved)
        for notice in resolved.notices:
            tell_of_no_effect(notice)
        return resolved

    def generate_many(
        self,
        requests: Iterable[Request | Resolved],
        observer: Observer | None = None,
        overrides: Iterable[Overrides] = (),
        *,
        waiting: Callable[[], Iterable[Request]] = tuple,
        recover: Callable[[], None] | None = None,
    ) -> Iterator[Generated]:
        """Draws the pictures in turn. A `Request` is prepared in its turn, so only one photo is held at a time.

        A text encoder that must be brought in also encodes the later prompts, and those that `waiting` returns.
        If the model's files or the GPU fail, `recover` is called, and the picture is tried once more.
        """
        observer = observer or Observer()
        remaining, each_overrides = iter(requests), iter(overrides)
        while request := next(remaining, None):
            remaining, later, following = itertools.tee(remaining, 3)
            upcoming = _prompts_of(itertools.chain(later, waiting()))
            resolved = self.prepare(request) if isinstance(request, Request) else request
            own_overrides = next(each_overrides, Overrides())
            observer.start(resolved)
            generated = None
            try:
                generated = self._generate(resolved, observer, own_overrides, upcoming)
            except (CheckpointError, RuntimeError):
                if not recover:
                    raise
                log.exception("the model's files or the GPU failed, so the model is loaded again")
            if generated is None:  # Out here the error is gone, and so are the tensors that its frames held.
                assert recover
                recover()
                generated = self._generate(resolved, observer, own_overrides, ())
            yield replace(generated, is_last=not any(itertools.chain(following, waiting())))

    def generate(self, request: Request | Resolved, observer: Observer | None = None) -> Generated:
        return next(self.generate_many([request], observer))

    def record(self, request: Resolved) -> Record:
        """Returns all that is needed to draw the picture again."""
        checkpoint, placement = self._model.checkpoint, self._model.placement
        names = checkpoint.names | checkpoint.fingerprints
        if not request.uses_control_net:
            names = {key: value for key, value in names.items() if not key.startswith("control_")}
        return make_record(
            request,
            **names,
            variant=checkpoint.variant,
            dtype=devices.dtype_name(placement.dtype),
            activations=placement.activations,
            quant=placement.quant,
            attention=placement.attention,
        )

    def _generate(
        self, request: Resolved, observer: Observer, overrides: Overrides, upcoming: Iterable[str]
    ) -> Generated:
        """If the model overflows FP16, the picture is drawn again, from the same random numbers."""
        model, generator = self._model, overrides.generator
        with model.lock:
            random_state = generator.get_state() if generator else None
            try:
                return self._generate_once(request, observer, overrides, upcoming)
            except NotFiniteError:
                if not model.placement.precision.fused_fp16:
                    raise
            tell("The model passed FP16's range, so it is loaded again with FP32 activations, which are slower.")
            model.place(replace(model.placement, overflowed=True))
            if generator and random_state is not None:
                generator.set_state(random_state)
            return self._generate_once(request, observer, overrides, ())

    def _generate_once(
        self, request: Resolved, observer: Observer, overrides: Overrides, upcoming: Iterable[str]
    ) -> Generated:
        with self._model.running("drawing", request) as runner:
            if overrides.prompt_embeds is None:
                runner.prompts.encode_ahead(list(request.prompts.values()), upcoming)
            generated = generate(runner, request, observer, overrides)
        is_from_text = overrides.prompt_embeds is None and overrides.negative_prompt_embeds is None
        if is_from_text and not observer.wants_to_stop():
            return replace(generated, record=self.record(request))
        return generated

    # Single stages

    def count_tokens(self, prompt: str) -> int:
        return len(self._model.checkpoint.tokenize(prompt))

    def encode_prompt(self, prompt: str) -> Tensor:
        """Returns the text encoder's output, [tokens, text_dim]."""
        with self._model.running("encoding the prompt") as runner:
            return runner.prompts.encode(prompt).clone()

    def check_embeds(self, embeds: Tensor) -> None:
        text_dim = self._model.checkpoint.transformer.config.text_dim
        if embeds.ndim != 2 or embeds.shape[1] != text_dim or not len(embeds):
            raise InputError(
                f"embeddings are {list(embeds.shape)}; give a list of [tokens, {text_dim}], as encode_prompt does"
            )
        self._model.checkpoint.check_caption_length(len(embeds))

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        return self._model.checkpoint.latent_shape(width, height)

    def decode(self, latent: Tensor) -> Tensor:
        """Returns the picture, [height, width, 3] from 0 to 1."""
        with self._model.running("decoding") as runner:
            return runner.autoencoder.decode(latent.to(runner.device, torch.float32))

    def preview(self, latent: Tensor) -> Image.Image:
        with self._model.running("previewing") as runner:
            return to_pil(runner.autoencoder.preview(latent))

    def read_lora(self, source: Path | Mapping[str, Tensor]) -> Lora:
        transformer = self._model.checkpoint.transformer
        return read_lora(source, transformer) if isinstance(source, Path) else from_tensors(source, transformer)

    # The weights

    def plan(self, request: Resolved | None = None) -> Plan:
        """Says which weights stay on the device for a request. With none, it is the plan in force."""
        return self._model.plan(request)

    def load(self, request: Resolved | None = None) -> None:
        self._model.load(request)

    def expect_one_command(self) -> None:
        """Says that the process ends with these pictures, so loading need not prepare for later ones."""
        self._model.is_for_one_command = True

    def unload(self) -> None:
        self._model.unload()

    def move(self, device: str | None, dtype: str | None) -> None:
        self._model.place(self._model.placement.moved(device, dtype))

    def reopen(self) -> None:
        """Opens the model's files anew, since they may have changed."""
        self.unload()
        description = self.description
        if not description.has_random_weights:
            self._model = Model(open_checkpoint(description.spec), description.spec)

    def replace_control_net(self, path: Path | None) -> None:
        self._model.replace_control_net(path)

    def forget_prompts(self) -> None:
        """The next picture then encodes its prompt, as a benchmark needs."""
        if runner := self._model.runner:
            runner.prompts.forget()

    def with_spec(self, spec: ModelSpec) -> "Engine":
        """Returns another engine on the same files, with that spec's device and precision."""
        return Engine(self._model.checkpoint, spec)

    def can_serve(self, spec: ModelSpec) -> bool:
        """Returns whether a spec that names these files comes to this engine's variant, device and precision."""
        checkpoint, own = self._model.checkpoint, self._model.placement
        other = replace(own, spec=spec)
        runs_alike = all(getattr(own, name) == getattr(other, name) for name in PLACEMENT_SETTINGS)
        return runs_alike and (spec.variant or checkpoint.default_variant) == checkpoint.variant

    def weight_files(self) -> set[Path]:
        """Returns the files of the text encoder, the transformer and the VAE."""
        return {tensor.file.path for part in self._model.checkpoint.parts for tensor in part.tensors.values()}

    def weight_bytes(self) -> int:
        return self._model.placement.weight_bytes(self._model.placement.precision)


def _prompts_of(requests: Iterable[Request | Resolved]) -> Iterator[str]:
    for request in requests:
        yield from filter(None, [request.prompt, request.negative_prompt])
