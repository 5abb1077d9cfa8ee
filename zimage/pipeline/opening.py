"""From the arguments of diffusers' loaders to an engine."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zimage import devices
from zimage.engine import Engine
from zimage.errors import InputError
from zimage.pipeline.components import COMPONENTS, HUB_OPTIONS, Component
from zimage.pipeline.live_parts import is_unchanged
from zimage.request.model import ModelSpec

Dtype = torch.dtype | str | None
# Only safetensors and GGUF are ever read, a piece at a time, and no model's code is run.
WITHOUT_EFFECT = ("use_safetensors", "low_cpu_mem_usage", "trust_remote_code")


def engine_for(options: dict[str, Any], like: Engine | None = None) -> Engine:
    """The engine `like`, or that of any component, is shared if the options change nothing in it."""
    options = {name: value for name, value in options.items() if value is not None and name not in WITHOUT_EFFECT}
    components = [value for value in options.values() if isinstance(value, Component)]
    like = like or next((each.engine for each in components if each.engine), None)
    settings = _settings(options, like)
    if like is None:
        return Engine.open(ModelSpec(**settings))
    if settings.get("dtype") == devices.dtype_name(like.description.dtype):
        del settings["dtype"]
    spec = replace(like.description.spec, **settings)
    return like if spec == like.description.spec else Engine.open(spec)


def dtype_name(dtype: Dtype) -> str | None:
    return None if dtype in (None, "auto") else str(dtype).removeprefix("torch.")


def _settings(options: dict[str, Any], like: Engine | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    modules = dict(like.description.spec.modules) if like else {}
    for name, value in options.items():
        if name in COMPONENTS:
            setting = COMPONENTS[name].kind.setting
            if name != "controlnet" and is_unchanged(value):
                modules[setting], settings[setting] = value, None
            elif not (isinstance(value, Component) and like and value.engine is like):
                modules.pop(setting, None)
                settings[setting] = _path_of(name, value)
        elif name == "tokenizer":
            settings[name] = _path_of(name, value)
        elif name in ("dtype", "torch_dtype"):
            settings["dtype"] = dtype_name(value)
        elif name == "device_map":
            settings["device"] = None if value in ("auto", "balanced") else str(value)
        elif name in HUB_OPTIONS:
            settings.setdefault("hub_options", {})[name] = value
        elif name == "quantization_config":
            raise InputError('zimage quantises by itself; give quant="int8" in the place of quantization_config')
        elif name in ModelSpec.settings():
            settings[name] = value
        else:
            raise TypeError(f"the pipeline got an unexpected keyword argument {name!r}")
    return settings | {"modules": modules}


def _path_of(name: str, value: Any) -> Path | str:
    path = value.path if isinstance(value, Component) else value
    if not isinstance(path, Path | str):
        raise InputError(
            f"zimage's pipeline cannot use this {type(value).__name__} as its {name}; give its file or folder, or keep "
            "diffusers' own pipeline and give that to zimage.accelerate"
        )
    return path
