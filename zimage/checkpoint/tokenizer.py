"""A prompt's token ids."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath

import tokenizers

from zimage.checkpoint.sources import Source
from zimage.errors import CheckpointError

# Qwen3's chat template for one user message, with a generation prompt and thinking enabled.
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"

Tokenize = Callable[[str], list[int]]


def find_tokenizer(source: Source, folder: str) -> Path:
    """Its tokenizer.json, or the vocab.json of the older layout."""
    whole, vocabulary, *others = (
        str(PurePosixPath(folder, name))
        for name in ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json")
    )
    path = source.first(whole, vocabulary)
    if path is None:
        raise CheckpointError(f"{source} has no {whole}; name a folder that has one with --tokenizer")
    if path.name == "vocab.json":
        source.all(others)
    return path


def load_tokenizer(path: Path) -> Tokenize:
    try:
        if path.name == "vocab.json":
            # Importing transformers takes seconds, so it is left for the layout that needs it.
            from transformers import Qwen2Tokenizer

            tokenizer = Qwen2Tokenizer.from_pretrained(path.parent, local_files_only=True).backend_tokenizer
        else:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises the base class.
        raise CheckpointError(
            f"cannot read the tokenizer {path} ({error}); download it again, or use --tokenizer"
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda prompt: tokenizer.encode(CHAT.format(prompt)).ids
