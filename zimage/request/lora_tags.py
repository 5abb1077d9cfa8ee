"""From the names of LoRAs, and their tags in a prompt, to their files. The engine takes only files."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from zimage.errors import InputError
from zimage.request.folders import NamedFiles
from zimage.request.inputs import LORA_STRENGTH, LORA_TAG, InputLora
from zimage.request.request import Request


def split_tags(prompt: str) -> tuple[str, dict[str, str]]:
    """Returns the prompt without its tags, and the strength that is typed for each LoRA's name."""
    # Of two strengths, the first is the text encoder's.
    strengths = {name.strip(): typed.split(":")[-1] or "1" for name, typed in LORA_TAG.findall(prompt)}
    return LORA_TAG.sub("", prompt).strip() if strengths else prompt, strengths


def with_tagged_loras(request: Request, find: Callable[[str], Path]) -> Request:
    """Moves the prompt's tags into the request's LoRAs. `find` returns a name's file."""
    prompt, strengths = split_tags(request.prompt or "")
    if request.tags_as_words or not strengths:
        return request
    loras = (InputLora(find(name), LORA_STRENGTH.parse("the strength", typed)) for name, typed in strengths.items())
    return replace(request, prompt=prompt, loras=(*(request.loras or ()), *loras))


def with_tags_as_words(request: Request) -> Request:
    """Returns a request that draws any tags as words, as the pictures of format version 1 were drawn."""
    return replace(request, tags_as_words=True) if request.lora_tags else request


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
