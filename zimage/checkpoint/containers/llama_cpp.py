"""Translates the tensor names and the settings of llama.cpp's Qwen3 into those of transformers."""

import re
from typing import Any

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


def is_llama_cpp(header: Header) -> bool:
    return header.container == "GGUF" and "token_embd.weight" in header.tensors


def in_transformers_terms(header: Header) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Returns the tensors under transformers' names, and the settings of a config.json."""
    if (architecture := header.metadata.get("general.architecture", "qwen3")) != "qwen3":
        raise CheckpointError(f"this is a {architecture} model, but Z-Image's text encoder is Qwen3-4B; use that")

    def renamed(match: re.Match[str]) -> str:
        layer, module = match.groups()
        name = NAMES.get(module, module)
        return f"layers.{layer}.{name}" if layer else name

    settings = {ours: header.metadata[theirs] for theirs, ours in SETTINGS.items() if theirs in header.metadata}
    scaling = header.metadata.get("qwen3.rope.scaling.type", "none")
    settings["rope_scaling"] = {"type": "default" if scaling == "none" else scaling}
    tensors = {re.sub(r"^(?:blk\.(\d+)\.)?(\w+)", renamed, name): each for name, each in header.tensors.items()}
    return tensors, settings
