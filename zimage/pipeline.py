"""Prompt to picture, under the names that diffusers uses."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from zimage import batch, devices, sampling
from zimage.checkpoint.checkpoint import Checkpoint, open_checkpoint
from zimage.engine import Engine
from zimage.errors import CheckpointError, InputError
from zimage.loading.planning import Plan
from zimage.progress import StepBar
from zimage.request import DEFAULT_MODEL, DEFAULT_STEPS, Request, check_memory_options, check_prompt, check_range
from zimage.residence import LIGHTER, Residence

SMALLER = "try a smaller size"


class ZImagePipeline:
    """Files are checked at once. Weights are read by `to`, or else for the first picture, onto the best device."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype | str | None = None,
        quant: str | None = None,
        max_vram: float | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.residence = Residence(checkpoint, devices.parse_dtype(dtype), quant, max_vram)
        self._bar_options: dict[str, Any] = {}

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path = DEFAULT_MODEL,
        *,
        torch_dtype: torch.dtype | str | None = None,
        dtype: torch.dtype | str | None = None,
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        low_cpu_mem_usage: bool = True,
        quant: str | None = None,
        max_vram: float | None = None,
    ) -> Self:
        """From a hub id, a folder in diffusers' layout, or "demo". `low_cpu_mem_usage` is always on."""
        precision = devices.parse_dtype(dtype or torch_dtype)
        check_memory_options(quant, max_vram)
        hub: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir, "token": token}
        checkpoint = open_checkpoint(pretrained_model_name_or_path, local_files_only=local_files_only, **hub)
        return cls(checkpoint, precision, quant, max_vram)

    @classmethod
    def from_files(
        cls,
        diffusion_model: str | Path | None = None,
        llm: str | Path | None = None,
        vae: str | Path | None = None,
        *,
        tokenizer: str | Path | None = None,
        model: str | Path = DEFAULT_MODEL,
        torch_dtype: torch.dtype | str | None = None,
        dtype: torch.dtype | str | None = None,
        quant: str | None = None,
        max_vram: float | None = None,
    ) -> Self:
        """From single files. A part that is not named, and the tokenizer, come from `model`."""
        precision = devices.parse_dtype(dtype or torch_dtype)
        check_memory_options(quant, max_vram)
        return cls(open_checkpoint(model, diffusion_model, llm, vae, tokenizer), precision, quant, max_vram)

    @property
    def device(self) -> torch.device:
        return self.residence.device

    @property
    def dtype(self) -> torch.dtype:
        return self.residence.dtype

    @property
    def plan(self) -> Plan:
        """Which weights stay on the device. Print it to read it."""
        return self.residence.plan()

    def place(self, device: str | int | torch.device | None = None, dtype: torch.dtype | str | None = None) -> Self:
        """Chooses where the model will run, without reading it yet."""
        self.residence.move(
            self.device if device is None else devices.choose_device(device), devices.parse_dtype(dtype)
        )
        return self

    def to(
        self, device: str | int | torch.device | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        """Loads the model. After a change it is read from its files again, so no precision is lost on the way."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        self.place(device, dtype).load()
        return self

    def load(self, *prompts: str) -> Engine:
        """The loaded model. `prompts` are checked while the weights are on their way."""
        return self.residence.load(prompts, self.tokenize)

    def set_progress_bar_config(self, **options: Any) -> None:
        """Options for tqdm, such as `disable=True`."""
        self._bar_options = options

    def tokenize(self, prompt: str) -> list[int]:
        check_prompt(prompt)
        ids = self.checkpoint.tokenizer(prompt)
        self.checkpoint.check_caption_length(len(ids))
        if max(ids) >= (known := self.checkpoint.text_encoder.config.vocabulary):
            raise CheckpointError(
                f"the tokenizer gave token {max(ids)}, but the text encoder has only {known}; "
                "name its own with --tokenizer"
            )
        return ids

    def encode_prompt(
        self,
        prompt: str | Sequence[str],
        device: torch.device | str | None = None,
        do_classifier_free_guidance: bool = True,
        negative_prompt: batch.Prompts = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`prompt_embeds` and `negative_prompt_embeds`: a [tokens, text_dim] tensor for each prompt."""
        positives, negatives = zip(*batch.pair_up(batch.texts(prompt), batch.texts(negative_prompt)), strict=True)

        def encode(prompts: Sequence[str]) -> list[Tensor]:
            return [self.load().encode(self.tokenize(text)).to(device or self.device) for text in prompts]

        with devices.working(self.device, "encoding the prompt", LIGHTER):
            return encode(positives), encode(negatives if do_classifier_free_guidance else ())

    def size(self, request: Request) -> tuple[int, int]:
        """The picture's width and height. One that this model or device cannot do is refused before any loading."""
        default = self.checkpoint.default_size
        width, height = request.width or default, request.height or default
        self.checkpoint.latent_shape(width, height)
        self.residence.plan(width * height)
        return width, height

    def draw(self, request: Request, on_step: Callable[[], None] | None = None) -> Image.Image:
        """One picture. Its seed gives the same noise on every device. `on_step` replaces the progress bar."""
        shape = self.checkpoint.latent_shape(*self.size(request))
        self.load(request.prompt)
        noise = sampling.draw_noise(1, shape, torch.Generator().manual_seed(request.seed), self.device)[0]
        negative = self.tokenize(request.negative_prompt) if request.guidance else None
        return batch.to_pil(self._paint(request, noise, self.tokenize(request.prompt), negative, on_step))

    def __call__(
        self,
        prompt: batch.Prompts = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int = DEFAULT_STEPS,
        *,
        guidance_scale: float = 0.0,
        negative_prompt: batch.Prompts = None,
        num_images_per_prompt: int = 1,
        generator: sampling.Generators = None,
        latents: Tensor | None = None,
        prompt_embeds: Sequence[Tensor] | None = None,
        negative_prompt_embeds: Sequence[Tensor] | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
    ) -> Any:
        """Pictures are drawn one after another, so each is exactly what it would be alone."""
        unwanted = next(filter(None, batch.texts(negative_prompt)), "")
        request = Request("", width, height, num_inference_steps, guidance=guidance_scale, negative_prompt=unwanted)
        batch.check_output_type(output_type)
        check_range("num_images_per_prompt", num_images_per_prompt, 1, 10_000, "call the pipeline in a loop for more")
        positives, negatives = batch.texts(prompt, prompt_embeds), batch.texts(negative_prompt, negative_prompt_embeds)
        pairs = [
            (self._ids(positive), self._ids(negative) if guidance_scale else None)
            for positive, negative in batch.pair_up(positives, negatives, num_images_per_prompt)
        ]
        shape = self.checkpoint.latent_shape(*self.size(request))
        if latents is None:
            latents = sampling.draw_noise(len(pairs), shape, generator, self.device)
        elif latents.shape != (len(pairs), *shape):
            raise InputError(f"latents are {list(latents.shape)}, but this size and count need {[len(pairs), *shape]}")
        painted = (
            self._paint(request, noise.to(self.device, torch.float32), *pair, decode=output_type != "latent")
            for noise, pair in zip(latents, pairs, strict=True)
        )
        images = batch.gather(painted, output_type, self.device)
        return batch.Output(images) if return_dict else (images,)

    def decode(self, latents: Tensor, output_type: str = "pil") -> Any:
        """The pictures of what `output_type="latent"` gave."""
        channels = self.checkpoint.vae.config.latent_channels
        if latents.ndim != 4 or latents.shape[1] != channels or not latents.numel():
            raise InputError(f"latents are {list(latents.shape)}, but must be [pictures, {channels}, height, width]")
        batch.check_output_type(output_type)
        self.load()
        with devices.working(self.device, "decoding", SMALLER):
            pictures = (self.residence.decode(latent.to(self.device, torch.float32)) for latent in latents)
            return latents if output_type == "latent" else batch.gather(pictures, output_type, self.device)

    def _paint(
        self,
        request: Request,
        noise: Tensor,
        positive: list[int] | Tensor,
        negative: list[int] | Tensor | None,
        on_step: Callable[[], None] | None = None,
        decode: bool = True,
    ) -> Tensor:
        engine, sigmas = self.load(), sampling.schedule(request.steps, self.checkpoint.shift)
        with devices.working(engine.device, "drawing", SMALLER):
            caption, against = engine.caption(positive), None if negative is None else engine.caption(negative)
            with (
                contextlib.nullcontext(on_step)
                if on_step
                else StepBar(engine.device, request.steps, self._bar_options) as step
            ):
                latent = engine.sample(noise, sigmas, caption, against, request.guidance, step)
            return self.residence.decode(latent) if decode else latent

    def _ids(self, text: batch.Text) -> list[int] | Tensor:
        """A prompt's tokens, or checked embeddings."""
        if not isinstance(text, Tensor):
            return self.tokenize(text)
        text_dim = self.checkpoint.transformer.config.text_dim
        if text.ndim != 2 or text.shape[1] != text_dim or not len(text):
            raise InputError(
                f"embeddings are {list(text.shape)}; give a list of [tokens, {text_dim}], as encode_prompt does"
            )
        self.checkpoint.check_caption_length(len(text))
        return text
