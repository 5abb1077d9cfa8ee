"""The pipeline translates diffusers' arguments into requests, and the engine's pictures into diffusers' results."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from zimage import devices
from zimage.checkpoint.containers.headers import read_header
from zimage.checkpoint.part import open_all
from zimage.engine import Engine, Plan, to_pil
from zimage.errors import InputError
from zimage.pipeline import arguments
from zimage.pipeline.adapters import Adapters
from zimage.pipeline.components import (
    COMPONENTS,
    HUB_OPTIONS,
    Component,
    FlowMatchEulerDiscreteScheduler,
    no_op,
    schedule_of,
)
from zimage.pipeline.opening import Dtype, dtype_name, engine_for
from zimage.pipeline.outputs import CALLBACK_TENSORS, OUTPUT_TYPES, Callback, CallbackObserver, Output, stacked
from zimage.request.dialects import Dialect
from zimage.request.kinds import Integer
from zimage.request.model import DEFAULT_MODEL
from zimage.request.request import Request

PICTURES_PER_PROMPT = Integer(1, 10_000, "call the pipeline in a loop for more")
in_python_terms = Dialect.PYTHON.errors


class ZImagePipeline(Adapters):
    """Files are checked at once. Weights are read by `to`, or else for the first picture, onto the best device."""

    enable_model_cpu_offload = enable_sequential_cpu_offload = enable_group_offload = no_op
    enable_attention_slicing = enable_xformers_memory_efficient_attention = no_op
    enable_vae_tiling = enable_vae_slicing = maybe_free_model_hooks = no_op

    @in_python_terms()
    def __init__(self, engine: Engine | None = None, scheduler: Any = None, **components: Any) -> None:
        """Takes an engine, or another pipeline's `components`."""
        self.engine = engine_for(components, engine) if components or not engine else engine
        super().__init__()
        self.scheduler = scheduler or FlowMatchEulerDiscreteScheduler(shift=self.engine.description.defaults.shift)
        self._bar_options: dict[str, Any] = {}
        self._interrupt = False
        self.num_timesteps = 0

    @in_python_terms()
    def __setattr__(self, name: str, value: Any) -> None:
        """Putting another part in the place of one opens the model with it."""
        if name == "scheduler":
            schedule_of(value)
        if name in (*COMPONENTS, "tokenizer"):
            # torch.compile wraps a component in a function, and there is nothing to compile.
            self.engine = engine_for({name: inspect.unwrap(value)}, self.engine)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Component:
        if name not in COMPONENTS:
            raise AttributeError(f"the pipeline has no {name}; docs/switching.md says what takes its place")
        kind = COMPONENTS[name]
        return kind(getattr(self.engine.description.spec, kind.kind.setting), self.engine)

    @property
    def components(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("transformer", "vae", "text_encoder", "scheduler")}

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path = DEFAULT_MODEL, **options: Any) -> Self:
        """Opens a hub id, a folder in diffusers' layout, or "demo". `options` are as for `from_files`."""
        return cls(model=pretrained_model_name_or_path, **options)

    @classmethod
    def from_single_file(cls, pretrained_model_link_or_path: str | Path, **options: Any) -> Self:
        """Opens a file that has the transformer, and perhaps the other parts too."""
        hub = {name: options[name] for name in HUB_OPTIONS if name in options}
        path = Component.from_single_file(pretrained_model_link_or_path, **hub).path
        assert path
        held = {part.kind.setting for part in open_all(path, read_header(path))}
        others: dict[str, Any] = {name: path for name, kind in COMPONENTS.items() if kind.kind.setting in held}
        others |= {"transformer": path, "model": options.pop("config", None)}
        return cls(**others | options)

    @classmethod
    def from_pipe(cls, pipeline: "ZImagePipeline", **options: Any) -> Self:
        """Returns a pipeline with the same LoRAs, which shares the loaded model unless the options change it."""
        if not isinstance(pipeline, ZImagePipeline):
            raise InputError("from_pipe takes a pipeline of zimage; give one of diffusers' to zimage.accelerate")
        pipe = cls(pipeline.engine, **{"scheduler": pipeline.scheduler} | options)
        pipe.share_adapters(pipeline)
        return pipe

    @classmethod
    def from_files(
        cls,
        diffusion_model: str | Path | None = None,
        llm: str | Path | None = None,
        vae: str | Path | None = None,
        **options: Any,
    ) -> Self:
        """Opens single files. A part that is not named, and the `tokenizer`, come from `model`.

        The other options are `dtype` or `torch_dtype`, `quant`, `attention`, `max_vram`, `variant`, `controlnet`
        and `models_dir`.
        """
        return cls(diffusion_model=diffusion_model, llm=llm, vae=vae, **options)

    @property
    def device(self) -> torch.device:
        return self.engine.description.device

    @property
    def interrupt(self) -> bool:
        """As in diffusers, a callback stops the picture by setting `_interrupt`."""
        return bool(self._interrupt)

    @property
    def dtype(self) -> torch.dtype:
        return self.engine.description.dtype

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
        self.engine.move(None if device is None else str(devices.choose_device(device)), dtype_name(dtype))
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
        max_sequence_length: int | None = None,
        joint_attention_kwargs: Mapping[str, float] | None = None,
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
        own = schedule_of(self.scheduler) | {"loras": self.scaled_loras(arguments.lora_scale(joint_attention_kwargs))}
        pictures = arguments.pictures_of(self.engine, pairs, own | arguments.settings_of(settings))
        arguments.check_lengths(self.engine, [text for pair in pairs for text in pair], max_sequence_length)
        self._interrupt, self.num_timesteps = False, pictures[0].request.passes[0].steps
        pictures = [picture for picture in pictures for _ in range(num_images_per_prompt)]
        pictures = arguments.with_noise(self.engine, pictures, generator, latents)
        generated = self.engine.generate_many(
            [picture.request for picture in pictures],
            observer,
            [replace(picture.overrides, decode=output_type != "latent") for picture in pictures],
        )
        if output_type == "pil":
            images = [each.to_pil() for each in generated]
        else:
            images = stacked((each.to_tensor() for each in generated), output_type, self.device)
        return Output(images) if return_dict else (images,)

    @in_python_terms()
    def encode_prompt(
        self,
        prompt: str | Sequence[str],
        device: torch.device | str | None = None,
        do_classifier_free_guidance: bool = True,
        negative_prompt: arguments.Prompts = None,
        max_sequence_length: int | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns `prompt_embeds` and `negative_prompt_embeds`: a [tokens, text_dim] tensor for each prompt."""
        pairs = arguments.pair_up(arguments.texts(prompt), arguments.texts(negative_prompt))
        requests = [Request(prompt=wanted, negative_prompt=unwanted) for wanted, unwanted in pairs]
        arguments.check_lengths(self.engine, [text for pair in pairs for text in pair], max_sequence_length)

        def encode(text: str | None) -> Tensor:
            return self.engine.encode_prompt(text or "").to(device or self.device)

        negatives = [encode(each.negative_prompt) for each in requests] if do_classifier_free_guidance else []
        return [encode(each.prompt) for each in requests], negatives

    @in_python_terms()
    def preview(self, latents: Tensor) -> Image.Image:
        """Returns a rough picture of the first latent, an eighth of the size, at next to no cost."""
        return self.engine.preview(latents.reshape(-1, *latents.shape[-3:])[0])

    @in_python_terms()
    def decode(self, latents: Tensor, output_type: str = "pil") -> Any:
        """Returns the pictures of what `output_type="latent"` gave."""
        channels = self.engine.description.latent_channels
        if latents.ndim != 4 or latents.shape[1] != channels or not latents.numel():
            raise InputError(f"latents are {list(latents.shape)}, but must be [pictures, {channels}, height, width]")
        if OUTPUT_TYPES.check("output_type", output_type) == "latent":
            return latents
        pictures = map(self.engine.decode, latents)
        return list(map(to_pil, pictures)) if output_type == "pil" else stacked(pictures, output_type, self.device)


def _with_every_keyword(signature: inspect.Signature) -> inspect.Signature:
    """Spells out `**settings`, so that a notebook's help and completion show them."""
    *parameters, _ = signature.parameters.values()
    others = (name for name in arguments.KEYWORDS if name not in signature.parameters)
    added = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in others)
    return signature.replace(parameters=[*parameters, *added])


ZImagePipeline.__call__.__signature__ = _with_every_keyword(inspect.signature(ZImagePipeline.__call__))  # type: ignore[attr-defined]
