"""Format version 1 drew `<lora:name:0.8>` as words. Its pictures redraw so, though a new prompt's tags are LoRAs."""

from dataclasses import dataclass, replace

from zimage.request.folders import NamedFiles
from zimage.request.inputs import LORA_TAG
from zimage.request.lora_tags import with_lora_files
from zimage.request.request import Request


@dataclass(frozen=True, kw_only=True)
class RequestWithTagsAsWords(Request):
    texts: frozenset[str]
    """The prompts whose tags are words. Any prompt that replaces one of them is read as usual."""

    def check(self) -> None:
        prompt = None if self.prompt in self.texts else self.prompt
        negative_prompt = None if self.negative_prompt in self.texts else self.negative_prompt
        Request.check(replace(self, prompt=prompt, negative_prompt=negative_prompt))


def tagged_texts(request: Request) -> frozenset[str]:
    return frozenset(text for text in (request.prompt, request.negative_prompt) if text and LORA_TAG.search(text))


def with_tags_as_words(request: Request) -> Request:
    texts = tagged_texts(request)
    return RequestWithTagsAsWords(**request.given(), texts=texts) if texts else request


def with_loras_found(request: Request, folder: NamedFiles) -> Request:
    """Like `with_lora_files`, but tags that are words stay in the prompt."""
    if isinstance(request, RequestWithTagsAsWords) and request.prompt in request.texts:
        return replace(with_lora_files(replace(request, prompt=None), folder), prompt=request.prompt)
    return with_lora_files(request, folder)
