"""The words that a LoRA's file says a prompt should have."""

import contextlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

MAX_CHARACTERS = 300


def trigger_words(file: Path) -> str:
    """Returns "" if the file names none. A file that cannot be read is refused only when a picture uses it."""
    with (
        contextlib.suppress(OSError, SafetensorError, ValueError, TypeError, AttributeError, RecursionError),
        safe_open(file, "numpy") as lora,
    ):
        metadata = lora.metadata() or {}
        words = metadata.get("modelspec.trigger_phrase") or _only_tag(metadata.get("ss_tag_frequency", "{}"))
        return words.strip() if len(words) <= MAX_CHARACTERS else ""
    return ""


def _only_tag(frequencies: str) -> str:
    """Trainers count the tags of their captions. If there is just one it is the trigger, and among several none is."""
    tags = {tag.strip() for folder in json.loads(frequencies).values() for tag in folder}
    return tags.pop() if len(tags) == 1 else ""
