"""The tokenizer inside llama.cpp's Qwen3."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

# The types of the tokens that are never split.
CONTROL, ADDED = 3, 4
# The file names its splitting rule, "qwen2", but does not hold it.
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def has_tokenizer(metadata: dict[str, Any]) -> bool:
    return all(f"tokenizer.ggml.{key}" in metadata for key in ("tokens", "merges", "token_type"))


def make_tokenizer(metadata: dict[str, Any]) -> Any:
    if (kind := metadata.get("tokenizer.ggml.pre", "qwen2")) != "qwen2":
        raise ValueError(f"it splits words as {kind}, not as qwen2")
    tokens, merges, kinds = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "merges", "token_type"))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN2_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    whole = (token for token, kind in zip(tokens, kinds, strict=True) if kind in (CONTROL, ADDED))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in whole])
    return tokenizer
