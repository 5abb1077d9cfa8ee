"""The objects that diffusers code passes around. Here they only name files, since the engine loads the weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from zimage.checkpoint.part import list_folder
from zimage.checkpoint.part_kinds import CONTROL_NET, TEXT_ENCODER, TRANSFORMER, VAE, PartKind
from zimage.checkpoint.sources import open_repository
from zimage.checkpoint.variants import OTHER_SCHEDULES
from zimage.errors import InputError
from zimage.files import home_expanded

HUB_FILE = re.compile(r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+).*")
HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
# The pipeline's own dtype and device hold for every part, and the rest change no picture.
LOADING_OPTIONS = ("torch_dtype", "dtype", "config", "use_safetensors", "low_cpu_mem_usage", "device_map")


def no_op(*_: Any, **__: Any) -> None:
    """Does nothing: the engine fits the model to the card, tiles when it must, and runs its own kernels."""


@dataclass(frozen=True)
class GGUFQuantizationConfig:
    """A GGUF file is recognised by itself, so this has nothing to say."""

    compute_dtype: Any = None


class Component:
    kind: ClassVar[PartKind]

    def __init__(self, path: Path | None = None, engine: Any = None) -> None:
        self.path = path
        self.engine = engine
        """The engine that it is a part of, if it came from a pipeline."""

    @classmethod
    def from_single_file(cls, pretrained_model_link_or_path: str | Path, subfolder: str = "", **options: Any) -> Self:
        hub = _hub_options(options)
        if link := HUB_FILE.fullmatch(str(pretrained_model_link_or_path)):
            return cls(open_repository(link[1], **{"revision": link[2]} | hub).all([link[3]])[0])
        return cls(home_expanded(pretrained_model_link_or_path))

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, subfolder: str = "", **options: Any) -> Self:
        source = open_repository(pretrained_model_name_or_path, **_hub_options(options))
        return cls(source.all(list_folder(cls.kind, source, subfolder).files)[0].parent)

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    eval = cuda = requires_grad_ = to
    compile = compile_repeated_blocks = enable_group_offload = enable_tiling = enable_slicing = no_op
    disable_tiling = disable_slicing = fuse_qkv_projections = no_op

    def set_attention_backend(self, backend: str) -> None:
        if "sage" in backend:
            raise InputError('for attention in eight bits, give attention="int8" to from_pretrained')

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise InputError(
            f"the {self.kind.title} is no torch module here; use encode_prompt or decode, or zimage.accelerate"
        )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the {self.kind.title} is no torch module here, and has no {name}; keep diffusers' own pipeline, and "
            "give that to zimage.accelerate"
        )


class ZImageTransformer2DModel(Component):
    kind = TRANSFORMER


class ZImageControlNetModel(Component):
    kind = CONTROL_NET


class AutoencoderKL(Component):
    kind = VAE


class TextEncoder(Component):
    kind = TEXT_ENCODER


COMPONENTS = {
    "transformer": ZImageTransformer2DModel,
    "vae": AutoencoderKL,
    "text_encoder": TextEncoder,
    "controlnet": ZImageControlNetModel,
}


class Config(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class FlowMatchEulerDiscreteScheduler:
    __slots__ = ["config"]

    def __init__(self, num_train_timesteps: int = 1000, shift: float = 1.0, **others: Any) -> None:
        self.config = Config(others, num_train_timesteps=num_train_timesteps, shift=shift)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **changes: Any) -> Self:
        return cls(**{**config, **changes})

    @property
    def shift(self) -> float:
        return float(self.config["shift"])

    def set_shift(self, shift: float) -> None:
        self.config["shift"] = shift


def schedule_of(scheduler: Any) -> dict[str, Any]:
    """Returns the settings that a scheduler stands for. It may be ours or diffusers' own."""
    name = type(scheduler).__name__
    if name != FlowMatchEulerDiscreteScheduler.__name__:
        raise InputError(f"zimage has no {name}; choose with `sampler` and `scheduler` in the call")
    if others := [key for key in OTHER_SCHEDULES if scheduler.config.get(key) and key != "use_beta_sigmas"]:
        raise InputError(f"the scheduler sets {others[0]}; choose with `sampler`, `scheduler` or `sigmas` in the call")
    settings: dict[str, Any] = {"shift": float(scheduler.shift)}
    if scheduler.config.get("use_beta_sigmas"):
        settings["scheduler"] = "diffusers_beta"
    return settings


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(options.pop("quantization_config", None), GGUFQuantizationConfig | None):
        raise InputError('zimage quantises by itself; give quant="int8" to the pipeline\'s from_pretrained')
    if unknown := sorted(options.keys() - {*HUB_OPTIONS, *LOADING_OPTIONS}):
        raise TypeError(f"loading got an unexpected keyword argument {unknown[0]!r}")
    return {name: value for name, value in options.items() if name in HUB_OPTIONS}
