"""Prompt to picture, under the names that diffusers uses."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from zimage import devices
from zimage.checkpoint.checkpoint import Checkpoint, open_checkpoint
from zimage.engine import editing
from zimage.engine import generate as painting
from zimage.engine.placement import LIGHTER, Residence
from zimage.engine.preview import preview
from zimage.engine.runner import Engine
from zimage.errors import CheckpointError, InputError
from zimage.loading.planning import Plan
from zimage.pictures import metadata as records
from zimage.pictures.reading import NO_PHOTOS, Photos
from zimage.pipeline import arguments as batch
from zimage.pipeline.adapters import Adapters
from zimage.request.request import DEFAULT_MODEL, Request, check_memory_options, check_prompt, check_range
from zimage.sampling import schedules as sampling

SMALLER = "try a smaller size"


class ZImagePipeline(Adapters):
    """Files are checked at once. Weights are read by `to`, or else for the first picture, onto the best device."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype | str | None = None,
        quant: str | None = None,
        max_vram: float | None = None,
    ) -> None:
        super().__init__(checkpoint)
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
        variant: str | None = None,
        controlnet: str | Path | None = None,
    ) -> Self:
        """From a hub id, a folder in diffusers' layout, or "demo". `low_cpu_mem_usage` is always on."""
        precision = devices.parse_dtype(dtype or torch_dtype)
        check_memory_options(quant, max_vram)
        options: dict[str, Any] = {
            "revision": revision,
            "cache_dir": cache_dir,
            "token": token,
            "control_net": controlnet,
            "variant": variant,
        }
        checkpoint = open_checkpoint(pretrained_model_name_or_path, local_files_only=local_files_only, **options)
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
        variant: str | None = None,
        controlnet: str | Path | None = None,
    ) -> Self:
        """From single files. A part that is not named, and the tokenizer, come from `model`."""
        precision = devices.parse_dtype(dtype or torch_dtype)
        check_memory_options(quant, max_vram)
        return cls(
            open_checkpoint(model, diffusion_model, llm, vae, tokenizer, controlnet, variant),
            precision,
            quant,
            max_vram,
        )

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
        return self.residence.load(prompts, self.tokenize, self.active_loras)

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

    def settle(self, request: Request, photos: Photos = NO_PHOTOS) -> Request:
        """With this model's defaults. What it or the device cannot do is refused before any loading."""
        request = painting.settled(request, photos, self.checkpoint)
        self.residence.plan(math.prod(painting.size_of(painting.second_pass(request))))
        return request

    def record(self, request: Request, photos: Photos = NO_PHOTOS) -> records.Record:
        """How a settled request's picture is made."""
        loras = [{"name": lora.name, "sha256": lora.sha256, "strength": each} for lora, each in self.active_loras]
        inputs = {key: {"name": photo.name, "sha256": photo.sha256} for key, photo in vars(photos).items() if photo}
        precision = {"dtype": devices.dtype_name(self.dtype), "quant": self.residence.quant}
        names = {
            key: name for key, name in self.checkpoint.names.items() if key != "control_net" or photos.control_image
        }
        return records.make_record(
            request, **names, variant=self.checkpoint.variant, **precision, loras=loras, **inputs
        )

    def draw(
        self,
        request: Request,
        on_step: Callable[[], None] | None = None,
        photos: Photos = NO_PHOTOS,
        watcher: painting.Watcher | None = None,
    ) -> Image.Image:
        """One picture. Its seed gives the same noise on every device. `on_step` replaces the progress bar."""
        request = self.settle(request, photos)
        self.load(request.prompt, *[request.negative_prompt] * bool(request.guidance))
        texts = [(self.tokenize(request.prompt), self.tokenize(request.negative_prompt) if request.guidance else None)]
        generator = torch.Generator().manual_seed(request.seed or 0)
        [picture] = self._paint(request, texts, [photos], generator, None, on_step, watcher)
        return self._recorded(picture, request, photos)

    def __call__(
        self,
        prompt: batch.Prompts = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        *,
        guidance_scale: float | None = None,
        negative_prompt: batch.Prompts = None,
        cfg_truncation: float | None = None,
        cfg_normalization: float | None = None,
        flow_shift: float | None = None,
        sigmas: Sequence[float] | None = None,
        image: Any = None,
        mask_image: Any = None,
        strength: float | None = None,
        control_image: Any = None,
        controlnet_conditioning_scale: float | None = None,
        hires: float | None = None,
        hires_strength: float | None = None,
        num_images_per_prompt: int = 1,
        generator: sampling.Generators = None,
        latents: Tensor | None = None,
        prompt_embeds: Sequence[Tensor] | None = None,
        negative_prompt_embeds: Sequence[Tensor] | None = None,
        callback_on_step_end: Callable[..., dict[str, Tensor] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = batch.CALLBACK_TENSORS,
        output_type: str = "pil",
        return_dict: bool = True,
    ) -> Any:
        """Pictures are drawn one after another, so each is exactly what it would be alone. See docs/python.md."""
        batch.check_output_type(output_type)
        check_range("num_images_per_prompt", num_images_per_prompt, 1, 10_000, "call the pipeline in a loop for more")
        positives, negatives = batch.texts(prompt, prompt_embeds), batch.texts(negative_prompt, negative_prompt_embeds)
        pairs = batch.pair_up(positives, negatives, num_images_per_prompt)
        photos = batch.photos(image, mask_image, control_image, len(positives))
        request = Request(
            *("", width, height, num_inference_steps, None, guidance_scale),
            next(filter(None, batch.texts(negative_prompt)), ""),
            *(cfg_truncation, cfg_normalization, flow_shift, None if sigmas is None else tuple(sigmas), strength),
            *(controlnet_conditioning_scale, hires, hires_strength),
        )
        request = self.settle(request, photos[0])
        texts = [(self._ids(wanted), self._ids(unwanted) if request.guidance else None) for wanted, unwanted in pairs]
        seeds = batch.seeds(generator if latents is None else None, len(pairs))
        watcher = batch.watcher(self, callback_on_step_end, callback_on_step_end_tensor_inputs)
        painted = self._paint(request, texts, photos, generator, latents, None, watcher, output_type != "latent")

        def recorded(index: int, picture: Tensor | Image.Image) -> Image.Image:
            wanted, unwanted = pairs[index]
            if isinstance(wanted, Tensor) or isinstance(unwanted, Tensor):
                return editing.to_pil(picture)
            own = replace(request, prompt=wanted, negative_prompt=unwanted, seed=seeds[index])
            return self._recorded(picture, own, photos[index * len(photos) // len(pairs)])

        pictures = itertools.starmap(recorded, enumerate(painted)) if output_type == "pil" else painted
        images = batch.gather(pictures, output_type, self.device)
        return batch.Output(images) if return_dict else (images,)

    def preview(self, latents: Tensor) -> Image.Image:
        """A rough picture of the first latent, an eighth of the size, at next to no cost."""
        self.load()
        with devices.working(self.device, "previewing", SMALLER):
            return editing.to_pil(preview(self.residence, latents.reshape(-1, *latents.shape[-3:])[0]))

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
        texts: Sequence[tuple[painting.Text, painting.Text | None]],
        photos: Sequence[Photos],
        generator: sampling.Generators,
        latents: Tensor | None,
        on_step: Callable[[], None] | None,
        watcher: painting.Watcher | None,
        decode: bool = True,
    ) -> Iterator[Tensor | Image.Image]:
        """The random numbers are drawn in diffusers' order: for any photos, and then for the noise."""
        count, shape = len(texts), self.checkpoint.latent_shape(*painting.size_of(request))
        generators = batch.each_generator(generator, count)
        if latents is not None and (latents.shape != (count, *shape) or photos[0].mask):
            raise InputError(
                f"latents are {list(latents.shape)}; this size and count need {[count, *shape]}, and no mask"
            )
        posteriors = None
        if latents is None:
            if painting.samples_its_photo(request, photos[0], self.checkpoint):
                draws = len(photos) if len(set(generators)) == 1 else count
                posteriors = sampling.draw_noise(
                    draws, shape, generator if draws == count else generators[0], self.device
                )
            latents = sampling.draw_noise(count, shape, generator, self.device)
        for index, (positive, negative) in enumerate(texts):
            self.load()
            own = photos[index * len(photos) // count]
            painter = painting.Painter(
                self.residence, request, own, positive, negative, on_step or self._bar_options, watcher
            )
            posterior = None if posteriors is None else posteriors[index * len(posteriors) // count]
            with devices.working(self.device, "drawing", SMALLER):
                picture = painter.paint(
                    latents[index].to(self.device, torch.float32), posterior, generators[index], decode
                )
            yield picture

    def _recorded(self, picture: Tensor | Image.Image, request: Request, photos: Photos) -> Image.Image:
        image = editing.to_pil(picture)
        if photos.init_image:
            image = image.copy() if image is photos.init_image.image else image
            image.info = dict(photos.init_image.image.info)  # Its colour profile.
        image.info |= records.entries(self.record(request, photos))
        return image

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
