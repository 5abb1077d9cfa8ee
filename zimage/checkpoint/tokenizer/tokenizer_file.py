"""Reads a tokenizer. As a program, it takes its path, and answers each line of JSON, a prompt, with that prompt's ids.

It imports nothing of zimage, so that it starts at once, however zimage was installed.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import tokenizers

# Qwen3's chat template for one user message, with a generation prompt and thinking enabled.
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
QWEN_VOCABULARY = 151_643
# These follow the vocabulary, in this order. A bare vocab.json lacks them.
ADDED_TOKENS = [
    *(f"<|{name}|>" for name in ("endoftext", "im_start", "im_end")),
    *(f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad", "vision") for end in ("start", "end")),
    *(f"<|{name}_pad|>" for name in ("vision", "image", "video")),
    *("<tool_call>", "</tool_call>"),
    *(f"<|{name}|>" for name in ("fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep")),
    *("<tool_response>", "</tool_response>", "<think>", "</think>"),
]


def read_tokenizer(path: Path) -> Callable[[str], list[int]]:
    if path.name == "vocab.json":
        # Importing transformers takes seconds, so it is left for the layout that needs it.
        from transformers import Qwen2TokenizerFast

        tokenizer = Qwen2TokenizerFast.from_pretrained(path.parent, local_files_only=True).backend_tokenizer
        if tokenizer.token_to_id("<|im_start|>") is None and tokenizer.get_vocab_size(False) == QWEN_VOCABULARY:
            tokenizer.add_tokens(ADDED_TOKENS)
    else:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return chat_encoder(tokenizer)


def chat_encoder(tokenizer: tokenizers.Tokenizer) -> Callable[[str], list[int]]:
    """Returns a function that puts a prompt into the chat template, and gives its ids."""
    if tokenizer.token_to_id("<|im_start|>") is None:
        raise ValueError("it lacks the chat's markers, so it is not Qwen3's")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda prompt: tokenizer.encode(CHAT.format(prompt)).ids


if __name__ == "__main__":
    tokenize = read_tokenizer(Path(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(tokenize(json.loads(line))), flush=True)
