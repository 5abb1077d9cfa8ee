"""From the names of LoRAs, and their tags in a prompt, to their files. The engine takes only files."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from zimage.errors import InputError
from zimage.request.folders import NamedFiles
from zimage.request.inputs import LORA_STRENGTH, LORA_TAG, InputLora
from zimage.request.request import Request


def with_tagged_loras(request: Request, find: Callable[[str], Path]) -> Request:
    """Moves the prompt's tags into the request's LoRAs. `find` returns a name's file."""
    if not (tags := LORA_TAG.findall(request.prompt or "")):
        return request
    # Of two strengths, the first is the text encoder's.
    strengths = {name.strip(): LORA_STRENGTH.parse("the strength", typed.split(":")[-1] or 1) for name, typed in tags}
    loras = (InputLora(find(name), strength) for name, strength in strengths.items())
    return replace(
        request, prompt=LORA_TAG.sub("", request.prompt or "").strip(), loras=(*(request.loras or ()), *loras)
    )


def with_lora_files(request: Request, folder: NamedFiles) -> Request:
    """Looks in the folder for the prompt's tags, and for each LoRA that is not given as a path."""

    def located(lora: InputLora) -> InputLora:
        if not isinstance(lora.source, Path) or os.path.exists(lora.source):
            return lora
        if not folder.folders:
            raise InputError(f"there is no LoRA file {lora.source}; give FILE or FILE:STRENGTH, or `models_dir`")
        return replace(lora, source=folder.find(str(lora.source)))

    if request.loras:
        request = replace(request, loras=tuple(map(located, request.loras)))
    return with_tagged_loras(request, folder.find) if folder.folders else request
