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
        if not self.path:
            return {}
        files = {
            file.relative_to(self.path).with_suffix("").as_posix(): file for file in self.path.rglob("*.safetensors")
        }
        # A name that is not UTF-8 is not printable, and could not be sent.
        return {name: file for name, file in sorted(files.items()) if name.isprintable() and os.path.isfile(file)}  # noqa: PTH113

    def file(self, name: str) -> Path:
        if (file := self.listing().get(name)) is None:
            raise InputError(f"`loras` names {name[:80]!r}, but there is no LoRA of that name; /v1/loras lists them")
        return file

    def find(self, strengths: Mapping[str, float]) -> tuple[InputLora, ...]:
        return tuple(InputLora(self.file(name), strength) for name, strength in strengths.items())

    def hide_path(self, message: str) -> str:
        return message.replace(f"{self.path}{os.sep}", "") if self.path else message
