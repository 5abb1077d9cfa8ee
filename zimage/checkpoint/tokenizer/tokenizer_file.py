"""Reads a tokenizer. As a program, it takes the tokenizer's path, and turns a JSON list of prompts into their ids.

It imports nothing of zimage, so that it starts at once, however zimage was installed.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import tokenizers

# Qwen3's chat template for one user message, with a generation prompt and thinking enabled.
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def read_tokenizer(path: Path) -> Callable[[str], list[int]]:
    if path.name == "vocab.json":
        # Importing transformers takes seconds, so it is left for the layout that needs it.
        from transformers import Qwen2Tokenizer

        tokenizer = Qwen2Tokenizer.from_pretrained(path.parent, local_files_only=True).backend_tokenizer
    else:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return in_chat(tokenizer)


def in_chat(tokenizer: tokenizers.Tokenizer) -> Callable[[str], list[int]]:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda prompt: tokenizer.encode(CHAT.format(prompt)).ids


if __name__ == "__main__":
    json.dump(list(map(read_tokenizer(Path(sys.argv[1])), json.load(sys.stdin))), sys.stdout)
