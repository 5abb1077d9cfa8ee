"""Qwen3, as far as Z-Image reads it: the last layer and the final norm never run."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zimage import ops
from zimage.model.weights import Weights


@dataclass(frozen=True)
class QwenConfig:
    vocabulary: int = 151_936
    dim: int = 2560
    layers: int = 35
    """The number of layers that run, which is one fewer than the checkpoint has."""
    query_heads: int = 32
    key_heads: int = 8
    head_dim: int = 128
    ffn_dim: int = 9728
    rope_theta: float = 1e6
    eps: float = 1e-6


class Prompt(NamedTuple):
    """A prompt between two layers. Adding the last branch is left to the next norm, which reads x anyway."""

    x: Tensor
    branch: Tensor | None
    rope: Tensor


class Layer:
    def __init__(self, config: QwenConfig, weights: Weights) -> None:
        self.heads = ops.Heads(config.query_heads, config.key_heads, config.head_dim, config.eps, half_split=True)
        self.eps = config.eps
        self.precision = weights.precision
        self.attention_norm = weights.fp32("attention_norm", config.dim)
        self.qkv = weights.projection("qkv", self.heads.width, config.dim)
        self.qk_norm = weights.fp32("qk_norm", 2 * config.head_dim)
        self.out = weights.projection("out", config.dim, config.query_heads * config.head_dim)
        self.ffn_norm = weights.fp32("ffn_norm", config.dim)
        self.gate_up = weights.projection("gate_up", 2 * config.ffn_dim, config.dim)
        self.down = weights.projection("down", config.dim, config.ffn_dim)

    def __call__(self, prompts: list[Prompt]) -> list[Prompt]:
        """Takes several prompts, so that a streamed layer is loaded once for all. Each is computed as if alone."""
        return [self._forward(*prompt) for prompt in prompts]

    def _forward(self, x: Tensor, branch: Tensor | None, rope: Tensor) -> Prompt:
        precision = self.precision
        x, y = self.qkv.norm(x, self.attention_norm, self.eps, branch, None, precision.inner)
        y = ops.qkv_gemm(*self.qkv.operands(y), self.qk_norm, rope, self.heads, precision.scale)
        y = ops.attention(*self.heads.split(y), causal=True, dtype=precision.weights)
        y = ops.linear(*self.out.operands(y), 1 / precision.scale, precision.stream)
        x, y = self.gate_up.norm(x, self.ffn_norm, self.eps, y, None, precision.inner)
        y = ops.swiglu_gemm(*self.gate_up.operands(y), precision.scale)
        return Prompt(x, ops.linear(*self.down.operands(y), 1 / precision.scale, precision.stream), rope)


class Qwen:
    def __init__(self, config: QwenConfig, weights: Weights) -> None:
        self.config = config
        self.stream_dtype = weights.precision.stream
        self.embedding = weights.table("embedding", config.vocabulary, config.dim)
        self.layers = [
            weights.layer(f"layers.{index}", functools.partial(Layer, config)) for index in range(config.layers)
        ]
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu") / config.head_dim
        self.frequencies = (1 / config.rope_theta**exponents).to(weights.device)

    def embed(self, ids: list[int]) -> Tensor:
        rows = self.embedding(ids)
        return rows.to(self.frequencies.device, self.stream_dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """x: [tokens, dim], from `embed`. Returns the same shape."""
        return self.encode_all([x])[0]

    def encode_all(self, embedded: list[Tensor]) -> list[Tensor]:
        prompts = [Prompt(x, None, self._rope(len(x))) for x in embedded]
        for layer in self.layers:
            prompts = layer(prompts)
        return [x if branch is None else ops.add(x, branch) for x, branch, _ in prompts]

    def _rope(self, tokens: int) -> Tensor:
        angles = torch.arange(tokens, device=self.frequencies.device)[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=-1)
