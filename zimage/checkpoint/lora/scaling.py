"""A LoRA's alpha, wherever its trainer put it."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zimage.checkpoint.sources import read_json
from zimage.errors import CheckpointError

ALPHA_KEYS = ("lora_alpha", "alpha")


@dataclass(frozen=True)
class Scaling:
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The LoRA's settings, under the keys of PEFT's config."""

    @staticmethod
    def of_file(path: Path, metadata: Mapping[str, Any]) -> "Scaling":
        if path.stem == "adapter_model" and path.with_name("adapter_config.json").exists():
            return Scaling(read_json(path.with_name("adapter_config.json")))
        plain = {key: value for key, value in metadata.items() if key.removeprefix("transformer.") in ALPHA_KEYS}
        entries = plain | dict(json.loads(metadata.get("lora_adapter_metadata", "{}")))
        return Scaling({key.removeprefix("transformer."): value for key, value in entries.items()})

    def check_patterns(self, modules: Collection[str]) -> None:
        for pattern in self.settings.get("alpha_pattern") or {}:
            if not any(_matches(pattern, module) for module in modules):
                raise CheckpointError(f"its alpha_pattern names {pattern}, which is none of its modules")

    def factor(self, module: str, stored_alpha: float | None, rank: int | None) -> float:
        """Returns alpha / rank. A Kronecker product of two whole sides has no rank, unless PEFT gave it one."""
        if rank is None and self.settings.get("peft_type") == "LOKR":
            rank = self._setting(module, "rank_pattern", "r")
        alpha = self._setting(module, "alpha_pattern", *ALPHA_KEYS) if stored_alpha is None else stored_alpha
        if alpha is None or not rank:
            return 1
        if not math.isfinite(alpha := float(alpha)):
            raise CheckpointError(f"{module.removesuffix('_weight')} has an alpha of {alpha}; download it again")
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _setting(self, module: str, patterns: str, *keys: str) -> Any:
        """Returns the module's own value from the setting `patterns`, or else the first of `keys` that is set."""
        for pattern, value in (self.settings.get(patterns) or {}).items():
            if _matches(pattern, module):
                return value
        return next((self.settings[key] for key in keys if key in self.settings), None)


def _matches(pattern: str, module: str) -> bool:
    return f"_{module}".endswith(f"_{pattern.lstrip('^').replace('.', '_')}_weight")
