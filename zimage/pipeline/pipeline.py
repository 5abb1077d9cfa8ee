"""The pipeline translates diffusers' arguments into requests, and the engine's pictures into diffusers' results."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from zimage import devices
from zimage.engine.engine import Engine
from zimage.engine.pixels import to_pil
from zimage.errors import InputError
from zimage.loading.planning import Plan
from zimage.pipeline import arguments
from zimage.pipeline.adapters import Adapters
from zimage.pipeline.outputs import CALLBACK_TENSORS, OUTPUT_TYPES, Callback, CallbackObserver, Output, gather
from zimage.request.dialects import Dialect
from zimage.request.kinds import Integer
from zimage.request.model import DEFAULT_MODEL, ModelSpec
from zimage.request.request import Request

Dtype = torch.dtype | str | None
PICTURES_PER_PROMPT = Integer(1, 10_000, "call the pipeline in a loop for more")
in_python_terms = Dialect.PYTHON.errors


class ZImagePipeline(Adapters):
    """Files are checked at once. Weights are read by `to`, or else for the first picture, onto the best device."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.checkpoint.transformer)
        self.engine = engine
        self._bar_options: dict[str, Any] = {}

    @classmethod
    @in_python_terms()
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        low_cpu_mem_usage: bool = True,
        **options: Any,
    ) -> Self:
        """Opens a hub id, a folder in diffusers' layout, or "demo". `options` are as for `from_files`."""
        hub = {"revision": revision, "cache_dir": cache_dir, "token": token, "local_files_only": local_files_only}
        return cls(Engine.open(_spec(model=pretrained_model_name_or_path, hub_options=hub, **options)))

    @classmethod
    @in_python_terms()
    def from_files(
        cls,
        diffusion_model: str | Path | None = None,
        llm: str | Path | None = None,
        vae: str | Path | None = None,
        **options: Any,
    ) -> Self:
        """Opens single files. A part that is not named, and the `tokenizer`, come from `model`.

        The other options are `dtype` or `torch_dtype`, `quant`, `attention`, `max_vram`, `variant` and
        `controlnet`.
        """
        return cls(Engine.open(_spec(diffusion_model=diffusion_model, llm=llm, vae=vae, **options)))

    @property
    def device(self) -> torch.device:
        return self.engine.placement.device

    @property
    def dtype(self) -> torch.dtype:
        return self.engine.placement.dtype

    @property
    @in_python_terms()
    def plan(self) -> Plan:
        """Which weights stay on the device. Print it to read it."""
        return self.engine.plan()

    @in_python_terms()
    def to(self, device: str | int | torch.device | torch.dtype | None = None, dtype: Dtype = None) -> Self:
        """Loads the model. After a change it is read from its files again, so no precision is lost on the way."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        self.engine.move(None if device is None else str(devices.choose_device(device)), _dtype_name(dtype))
        self.engine.load()
        return self

    def set_progress_bar_config(self, **options: Any) -> None:
        """Takes options for tqdm, such as `disable=True`."""
        self._bar_options = options

    @in_python_terms()
    def __call__(
        self,
        prompt: arguments.Prompts = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        *,
        negative_prompt: arguments.Prompts = None,
        num_images_per_prompt: int = 1,
        generator: arguments.Generators = None,
        latents: Tensor | None = None,
        prompt_embeds: Sequence[Tensor] | None = None,
        negative_prompt_embeds: Sequence[Tensor] | None = None,
        callback_on_step_end: Callback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = CALLBACK_TENSORS,
        output_type: str = "pil",
        return_dict: bool = True,
        **settings: Any,
    ) -> Any:
        """Draws the pictures one after another, so each is exactly what it would be alone. See docs/python.md."""
        OUTPUT_TYPES.check("output_type", output_type)
        PICTURES_PER_PROMPT.check("num_images_per_prompt", num_images_per_prompt)
        observer = CallbackObserver(self, callback_on_step_end, callback_on_step_end_tensor_inputs, **self._bar_options)
        settings |= {"height": height, "width": width, "num_inference_steps": num_inference_steps}
        pairs = arguments.pair_up(
            arguments.texts(prompt, prompt_embeds), arguments.texts(negative_prompt, negative_prompt_embeds)
        )
        pictures = arguments.pictures_of(self.engine, pairs, arguments.settings_of(settings) | {"loras": self.loras})
        pictures = [picture for picture in pictures for _ in range(num_images_per_prompt)]

        def outputs() -> Iterator[Any]:
            for index, (request, overrides) in enumerate(
                arguments.with_noise(self.engine, pictures, generator, latents)
            ):
                upcoming = (prompt for later, _ in pictures[index + 1 :] for prompt in later.prompts)
                overrides = replace(overrides, decode=output_type != "latent")
                result = self.engine.generate(request, observer, overrides, upcoming)
                yield result.to_pil() if output_type == "pil" else result.output

        images = gather(outputs(), output_type, self.device)
        return Output(images) if return_dict else (images,)

    @in_python_terms()
    def encode_prompt(
        self,
        prompt: str | Sequence[str],
        device: torch.device | str | None = None,
        do_classifier_free_guidance: bool = True,
        negative_prompt: arguments.Prompts = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns `prompt_embeds` and `negative_prompt_embeds`: a [tokens, text_dim] tensor for each prompt."""
        pairs = arguments.pair_up(arguments.texts(prompt), arguments.texts(negative_prompt))
        requests = [Request(prompt=wanted, negative_prompt=unwanted) for wanted, unwanted in pairs]
        with self.engine.running("encoding the prompt") as runner:

            def encode(text: str | None) -> Tensor:
                return runner.prompts.encode(text or "").to(device or self.device, copy=True)

            negatives = [encode(each.negative_prompt) for each in requests] if do_classifier_free_guidance else []
            return [encode(each.prompt) for each in requests], negatives

    @in_python_terms()
    def preview(self, latents: Tensor) -> Image.Image:
        """Returns a rough picture of the first latent, an eighth of the size, at next to no cost."""
        with self.engine.running("previewing") as runner:
            return to_pil(runner.autoencoder.preview(latents.reshape(-1, *latents.shape[-3:])[0]))

    @in_python_terms()
    def decode(self, latents: Tensor, output_type: str = "pil") -> Any:
        """Returns the pictures of what `output_type="latent"` gave."""
        channels = self.engine.checkpoint.vae.config.latent_channels
        if latents.ndim != 4 or latents.shape[1] != channels or not latents.numel():
            raise InputError(f"latents are {list(latents.shape)}, but must be [pictures, {channels}, height, width]")
        if OUTPUT_TYPES.check("output_type", output_type) == "latent":
            return latents
        with self.engine.running("decoding") as runner:
            pictures = (runner.autoencoder.decode(latent.to(self.device, torch.float32)) for latent in latents)
            return gather(pictures, output_type, self.device)


def _spec(dtype: Dtype = None, torch_dtype: Dtype = None, controlnet: Any = None, **options: Any) -> ModelSpec:
    return ModelSpec(dtype=_dtype_name(dtype or torch_dtype), control_net=controlnet, **options)


def _dtype_name(dtype: Dtype) -> str | None:
    return None if dtype in (None, "auto") else str(dtype).removeprefix("torch.")


def _with_every_keyword(signature: inspect.Signature) -> inspect.Signature:
    """Spells out `**settings`, so that a notebook's help and completion show them."""
    *parameters, _ = signature.parameters.values()
    others = (name for name in arguments.KEYWORDS if name not in signature.parameters)
    added = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in others)
    return signature.replace(parameters=[*parameters, *added])


ZImagePipeline.__call__.__signature__ = _with_every_keyword(inspect.signature(ZImagePipeline.__call__))  # type: ignore[attr-defined]
