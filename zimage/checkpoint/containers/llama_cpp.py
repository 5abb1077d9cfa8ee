"""llama.cpp's Qwen3: its names, its settings and its tokenizer."""

import re
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from zimage.checkpoint.containers.headers import Header
from zimage.checkpoint.containers.stored import Stored
from zimage.errors import CheckpointError

NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
}
SETTINGS = {
    "qwen3.block_count": "num_hidden_layers",
    "qwen3.rope.freq_base": "rope_theta",
    "qwen3.attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
# The file names its splitting rule, "qwen2", but does not hold it.
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROL, ADDED = 3, 4


def is_llama_cpp(header: Header) -> bool:
    return header.container == "GGUF" and "token_embd.weight" in header.tensors


def translated(header: Header) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Under transformers' names, with the settings of a config.json."""
    if (architecture := header.metadata.get("general.architecture", "qwen3")) != "qwen3":
        raise CheckpointError(f"this is a {architecture} model, but Z-Image's text encoder is Qwen3-4B; use that")

    def renamed(match: re.Match[str]) -> str:
        return f"layers.{match[1]}." * bool(match[1]) + NAMES.get(match[2], match[2])

    settings = {ours: header.metadata[theirs] for theirs, ours in SETTINGS.items() if theirs in header.metadata}
    settings["rope_scaling"] = {
        "type": header.metadata.get("qwen3.rope.scaling.type", "none").replace("none", "default")
    }
    return {re.sub(r"^(?:blk\.(\d+)\.)?(\w+)", renamed, name): each for name, each in header.tensors.items()}, settings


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
