"""The LoRAs that requests may ask for. A name is looked up in the folder's listing, and is never made into a path."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from zimage.errors import InputError
from zimage.request.inputs import InputLora


@dataclass(frozen=True)
class LoraFolder:
    path: Path | None = None

    def listing(self) -> dict[str, Path]:
        return {file.stem: file for file in sorted(self.path.glob("*.safetensors"))} if self.path else {}

    def find(self, strengths: Mapping[str, float]) -> tuple[InputLora, ...]:
        known = self.listing() if strengths else {}
        for name in strengths:
            if name not in known:
                raise InputError(
                    f"`loras` names {name[:80]!r}, but there is no LoRA of that name; /v1/loras lists them"
                )
        return tuple(InputLora(known[name], strength) for name, strength in strengths.items())

    def hide_path(self, message: str) -> str:
        return message.replace(f"{self.path}{os.sep}", "") if self.path else message
