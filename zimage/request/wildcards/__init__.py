"""`{red|blue}` and `__animals__` in a prompt. What is picked follows from the picture's seed."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zimage.errors import InputError
from zimage.request.folders import NamedFiles
from zimage.request.kinds import MAX_PROMPT_CHARACTERS
from zimage.request.lora_tags import with_lora_files
from zimage.request.request import Request
from zimage.request.wildcards.folder import WildcardFolder
from zimage.request.wildcards.syntax import MAX_DEPTH, File, Group, Line, Node, parse

MAX_PICKS = 1000


class Wildcards:
    def __init__(self, folder: Path | None, loras: NamedFiles) -> None:
        if folder and not folder.is_dir():
            raise InputError(f"{folder} is not a folder of wildcards; name the folder that has their .txt files")
        self.folder, self.loras = WildcardFolder(folder), loras

    def expanded(self, request: Request) -> Request:
        """Returns the request that is drawn. Only the LoRA tags that were picked load their LoRAs."""
        prompt, negative = (
            text and _Expansion(self.folder, f"{name} {request.seed}").text_of(text)
            for name, text in (("prompt", request.prompt), ("negative prompt", request.negative_prompt))
        )
        return with_lora_files(replace(request, prompt=prompt, negative_prompt=negative), self.loras)

    @staticmethod
    def appear_in(request: Request) -> bool:
        texts = filter(None, [request.prompt, request.negative_prompt])
        return any(not isinstance(node, str) for text in texts for node in parse(text))


class _Expansion:
    def __init__(self, folder: WildcardFolder, seed: str) -> None:
        self.folder, self.generator, self.picks = folder, random.Random(seed), 0

    def text_of(self, prompt: str) -> str:
        pieces, length = [], 0
        for piece in self._pieces(parse(prompt), 0):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
                raise InputError(f"the wildcards give more than {MAX_PROMPT_CHARACTERS:,} characters; use fewer")
        return "".join(pieces)

    def _pieces(self, nodes: list[Node], depth: int) -> Iterator[str]:
        for node in nodes:
            if isinstance(node, str):
                yield node
            elif isinstance(node, File):
                yield from self._picked(Group(self.folder.options(node.name)), depth + 1)
            elif isinstance(node, Line):
                yield from self._pieces(_parsed(node, depth), depth)
            else:
                yield from self._picked(node, depth + 1)

    def _picked(self, group: Group, depth: int) -> Iterator[str]:
        options = group.options
        # {2$$__animals__} picks two of the file's lines.
        if len(options.items) == 1 and len(only := options.items[0]) == 1 and isinstance(only[0], File):
            options = self.folder.options(only[0].name)
        most = len(options.items) if group.most is None else min(group.most, len(options.items))
        least = min(group.least, most)
        count = least + int(self.generator.random() * (most - least + 1))
        self.picks += max(count, 1)
        if self.picks > MAX_PICKS:
            raise InputError(f"the wildcards make more than {MAX_PICKS:,} picks for one prompt; use fewer")
        for index, nodes in enumerate(options.pick(count, self.generator)):
            if index:
                yield group.separator
            yield from self._pieces(nodes, depth)


def _parsed(line: Line, depth: int) -> list[Node]:
    if depth > MAX_DEPTH:
        raise InputError(f"__{line.name}__ is nested more than {MAX_DEPTH} deep; look for a file that names itself")
    try:
        return parse(line.text)
    except InputError as error:
        raise InputError(f"in the file of __{line.name}__, {error}") from None
