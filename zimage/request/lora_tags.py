"""AUTOMATIC1111's `<lora:name:strength>` in a prompt."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from zimage.errors import InputError
from zimage.request.folders import NamedFiles
from zimage.request.inputs import LORA_STRENGTH, InputLora
from zimage.request.kinds import shown
from zimage.request.request import Request

TAG = re.compile(r" ?<(?:lora|lyco):([^:<>]{1,300})(?::([^<>]{0,60}))?>", re.IGNORECASE)


def with_tagged_loras(request: Request, find: Callable[[str], Path]) -> Request:
    """Moves the prompt's tags into the request's LoRAs. `find` returns a name's file."""
    if not (tags := TAG.findall(request.prompt or "")):
        return request
    # Of two strengths, the first is the text encoder's.
    strengths = {name.strip(): LORA_STRENGTH.parse("the strength", typed.split(":")[-1] or 1) for name, typed in tags}
    loras = (InputLora(find(name), strength) for name, strength in strengths.items())
    return replace(request, prompt=TAG.sub("", request.prompt or "").strip(), loras=(*(request.loras or ()), *loras))


def with_named_loras(request: Request, folder: NamedFiles) -> Request:
    """Finds the tagged LoRAs, and those whose names are no paths."""

    def located(lora: InputLora) -> InputLora:
        if not isinstance(lora.source, Path) or os.path.exists(lora.source):
            return lora
        if not folder.folders:
            raise InputError(f"there is no LoRA file {lora.source}; give FILE or FILE:STRENGTH, or `models_dir`")
        return replace(lora, source=folder.find(str(lora.source)))

    if request.loras:
        request = replace(request, loras=tuple(map(located, request.loras)))
    return with_tagged_loras(request, folder.find) if folder.folders else request


def refuse_tags(request: Request) -> None:
    for setting in ("prompt", "negative_prompt"):
        if tag := TAG.search(getattr(request, setting) or ""):
            raise InputError(
                f"`{setting}` has {shown(tag[0].strip())}, which would be drawn as words; "
                "give its file with `loras`, or its folder with `models_dir`"
            )
