"""The LoRAs that requests may ask for."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from zimage.errors import InputError
from zimage.request.folders import NamedFiles
from zimage.request.inputs import InputLora
from zimage.request.kinds import shown


@dataclass(frozen=True)
class LoraFolder:
    folders: tuple[Path, ...] = ()

    @property
    def files(self) -> NamedFiles:
        return NamedFiles("loras", self.folders)

    def file(self, name: str) -> Path:
        if file := self.files.search(name):
            return file
        raise InputError(f"`loras` names {shown(name)}, but there is no LoRA of that name; /v1/loras lists them")

    def namer(self) -> Callable[[str], str]:
        """Returns what a request calls the LoRA that a picture names. One that is not here keeps its name.

        The folder is walked at most once, however many pictures are described.
        """
        listing = functools.cache(self.files.listing)

        def name_of(file_name: str) -> str:
            wanted = re.split(r"[/\\]", file_name)[-1]
            fitting = [name for name, file in listing().items() if wanted in (file.name, file.stem)]
            return fitting[0] if len(fitting) == 1 else file_name

        return name_of

    def find(self, strengths: Mapping[str, float]) -> tuple[InputLora, ...]:
        return tuple(InputLora(self.file(name), strength) for name, strength in strengths.items())

    def hide_path(self, message: str) -> str:
        for folder in self.folders:
            message = message.replace(f"{folder}{os.sep}", "")
        return message
