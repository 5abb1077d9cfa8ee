"""A pipeline's LoRAs, under diffusers' names. A change takes effect with the next picture."""

import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from zimage.checkpoint.lora.reading import Lora
from zimage.checkpoint.sources import open_repository
from zimage.engine import Engine
from zimage.errors import CheckpointError, InputError
from zimage.files import home_expanded
from zimage.request.dialects import Dialect
from zimage.request.folders import NamedFiles
from zimage.request.inputs import LORA_STRENGTH, InputLora

USUAL_NAMES = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors")


@dataclass
class _State:
    loras: dict[str, Lora] = field(default_factory=dict)
    strengths: dict[str, float] = field(default_factory=dict)
    fused: dict[Lora, float] = field(default_factory=dict)
    """These keep their strengths until they are unfused, even if they are unloaded."""
    enabled: bool = True
    changing: threading.RLock = field(default_factory=threading.RLock)


class Adapters:
    engine: Engine

    def __init__(self) -> None:
        self._state = _State()

    @property
    def loras(self) -> tuple[InputLora, ...]:
        return self.scaled_loras(1)

    def scaled_loras(self, scale: float) -> tuple[InputLora, ...]:
        with (state := self._state).changing:
            active = {
                state.loras[name]: scale * strength for name, strength in state.strengths.items() if state.enabled
            }
            return tuple(InputLora(lora, strength) for lora, strength in (active | state.fused).items())

    def share_adapters(self, other: "Adapters") -> None:
        self._state = other._state  # noqa: SLF001

    def fuse_lora(
        self,
        components: object = None,
        lora_scale: float = 1.0,
        adapter_names: Sequence[str] | None = None,
        safe_fusing: bool = False,
    ) -> None:
        """Every LoRA is merged anyway, so this only fixes the strengths."""
        with (state := self._state).changing:
            for name in self._known(list(state.strengths) if adapter_names is None else adapter_names):
                strength = state.fused.setdefault(state.loras[name], lora_scale * state.strengths.get(name, 1))
                if name in state.strengths:  # As in diffusers, the scale outlasts unfusing.
                    state.strengths[name] = strength

    def unfuse_lora(self, components: object = None) -> None:
        with self._state.changing:
            self._state.fused.clear()

    def disable_lora(self) -> None:
        self._state.enabled = False

    def enable_lora(self) -> None:
        self._state.enabled = True

    def get_list_adapters(self) -> dict[str, list[str]]:
        return {"transformer": list(self._state.loras)} if self._state.loras else {}

    @Dialect.PYTHON.errors()
    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: str | Path | Mapping[str, Tensor],
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
        **hub_options: Any,
    ) -> None:
        """Reads a file, a folder or hub id with `weight_name`, or tensors. It joins the active ones, at strength 1."""
        source = pretrained_model_name_or_path_or_dict
        if adapter_name in self._state.loras:
            raise InputError(f"there is already an adapter {adapter_name!r}; give another name, or delete that one")
        if isinstance(source, Mapping):
            lora = self.engine.read_lora(source)
        else:
            lora = self.engine.read_lora(self._named(source) or _find(source, weight_name, hub_options))
        with self._state.changing:
            name = adapter_name or next(n for i in itertools.count() if (n := f"default_{i}") not in self._state.loras)
            self._state.loras[name] = lora
            self._state.strengths[name] = 1.0

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: float | Sequence[float] | None = None
    ) -> None:
        """Makes these the only active ones."""
        names = self._known(adapter_names)
        given = 1 if adapter_weights is None else adapter_weights
        strengths = list(given) if isinstance(given, Sequence) else [given] * len(names)
        if len(strengths) != len(names):
            raise InputError(f"there are {len(strengths)} weights for {len(names)} adapters; give one for each")
        checked = [LORA_STRENGTH.check("the LoRA strength", each) for each in strengths]
        with self._state.changing:
            self._state.strengths = dict(zip(self._known(names), checked, strict=True))

    def get_active_adapters(self) -> list[str]:
        return list(self._state.strengths)

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        with self._state.changing:
            for name in self._known(adapter_names):
                self._state.loras.pop(name, None)
                self._state.strengths.pop(name, None)

    def unload_lora_weights(self) -> None:
        with self._state.changing:
            self.delete_adapters(list(self._state.loras))

    def _named(self, source: str | Path) -> Path | None:
        folder = NamedFiles.within(self.engine.description.spec.models_dir, "loras")
        return None if os.path.exists(source) else folder.search(str(source))

    def _known(self, adapter_names: str | Sequence[str]) -> list[str]:
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        for name in names:
            if name not in self._state.loras:
                raise InputError(f"there is no adapter {name!r}; those loaded are {list(self._state.loras)}")
        return names


def _find(source: str | Path, weight_name: str | None, hub_options: dict[str, Any]) -> Path:
    path = home_expanded(source)
    if not path.is_dir() and (path.exists() or isinstance(source, Path) or path.suffix in (".safetensors", ".sft")):
        return path
    place = open_repository(path if path.is_dir() else source, **hub_options)
    only = list(path.glob("*.safetensors"))
    found = place.first(*[weight_name] if weight_name else USUAL_NAMES)
    if found and found.name == USUAL_NAMES[1]:
        place.first("adapter_config.json")
    if found or (len(only) == 1 and not weight_name):
        return found or only[0]
    raise CheckpointError(f"{source} has no {weight_name or ' or '.join(USUAL_NAMES)}; name the LoRA's file itself")
