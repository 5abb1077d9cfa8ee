"""Prompt to picture, under the names that diffusers uses."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from zimage import batch, devices, sampling
from zimage.checkpoint.checkpoint import Checkpoint, open_checkpoint
from zimage.engine import Engine
from zimage.errors import CheckpointError, InputError
from zimage.loading import Networks, load_networks
from zimage.progress import StepBar
from zimage.request import DEFAULT_MODEL, DEFAULT_STEPS, Request, check_prompt, check_range

SMALLER = "try a smaller size"
LIGHTER = "free some memory, or try a 16-bit --dtype or another --device"


class ZImagePipeline:
    """Files are checked at once. Weights are read by `to`, or else for the first picture, onto the best device."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | str | None = None) -> None:
        self.checkpoint = checkpoint
        self._dtype = devices.parse_dtype(dtype)
        self._device: torch.device | None = None
        self._engine: Engine | None = None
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
    ) -> Self:
        """From a hub id, a folder in diffusers' layout, or "demo". `low_cpu_mem_usage` is always on."""
        precision = devices.parse_dtype(dtype or torch_dtype)
        hub: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir, "token": token}
        return cls(open_checkpoint(pretrained_model_name_or_path, local_files_only=local_files_only, **hub), precision)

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
    ) -> Self:
        """From single safetensors files. A part that is not named, and the tokenizer, come from `model`."""
        precision = devices.parse_dtype(dtype or torch_dtype)
        return cls(open_checkpoint(model, diffusion_model, llm, vae, tokenizer), precision)

    @property
    def device(self) -> torch.device:
        return self._device or devices.choose_device()

    @property
    def dtype(self) -> torch.dtype:
        if self._engine:
            return self._engine.dtype
        return self._dtype or devices.default_dtype(self.device, self.checkpoint.weight_bytes(torch.float32))

    def place(self, device: str | int | torch.device | None = None, dtype: torch.dtype | str | None = None) -> Self:
        """Chooses where the model will run, without reading it yet."""
        chosen, precision = self.device if device is None else devices.choose_device(device), devices.parse_dtype(dtype)
        if self._engine and (chosen, precision or self.dtype) != (self.device, self.dtype):
            self._engine = None
        self._device, self._dtype = chosen, precision or self._dtype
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
        """The loaded model. The tokenizer is read, and `prompts` are checked, while the weights are on their way."""
        if self._engine is None:
            device, dtype = self.device, self.dtype
            self._require_memory()

            def meanwhile(networks: Networks) -> None:
                if device.type == "cuda":
                    Engine(networks, device, dtype).rehearse()
                preparing.result()
                for prompt in prompts or [""]:
                    self.tokenize(prompt)

            with ThreadPoolExecutor(1) as helper, devices.working(device, "loading the model", LIGHTER):
                preparing = helper.submit(self.checkpoint.tokenizer.prepare, prompts)
                self._engine = Engine(load_networks(self.checkpoint, device, dtype, meanwhile), device, dtype)
            self._device = device
        return self._engine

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
        self._require_memory((width, height))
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
        if output_type not in batch.OUTPUT_TYPES:
            raise InputError(f"output_type {output_type!r} is not known; try one of {', '.join(batch.OUTPUT_TYPES)}")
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
        images = batch.gather(painted, output_type)
        return batch.Output(images) if return_dict else (images,)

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
            return engine.decode(latent) if decode else latent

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

    def _require_memory(self, size: tuple[int, int] | None = None) -> None:
        device, dtype = self.device, self.dtype
        if self._engine and device.type == "cuda":
            return  # A GPU's allocator raises an error by itself; in main memory the process would be killed.
        needed = self.checkpoint.weight_bytes(dtype)
        devices.require_memory(device, needed, f"the model in {devices.dtype_name(dtype)}", LIGHTER)
        if size:
            needed += self.checkpoint.picture_bytes(*size, dtype)
            devices.require_memory(device, needed, f"the model with a {size[0]}x{size[1]} picture", SMALLER)
