"""Z-Image's single-stream diffusion transformer."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage import ops
from zimage.errors import CheckpointError
from zimage.model.positions import PATCH, TOKEN_MULTIPLE, Rope, padded
from zimage.model.projections import Projection
from zimage.model.weights import Weights
from zimage.ops.core.operands import Operand

SINUSOIDS = 256
QK_EPS = 1e-5
FINAL_EPS = 1e-6
# Wan2GP's defaults for Z-Image: the cap on a guided token's norm, and its share of the result.
NAG_TAU, NAG_ALPHA = 3.5, 0.5


@dataclass(frozen=True)
class DiTConfig:
    dim: int = 3840
    layers: int = 30
    refiner_layers: int = 2
    head_dim: int = 128
    ffn_dim: int = 10_240
    text_dim: int = 2560
    time_dim: int = 256
    time_hidden_dim: int = 1024
    latent_channels: int = 16
    rope_axes: tuple[int, ...] = (32, 48, 48)
    rope_lengths: tuple[int, ...] = (1536, 512, 512)
    rope_theta: float = 256.0
    time_scale: float = 1000.0
    eps: float = 1e-5
    is_twinflow: bool = False
    """Whether it has TwinFlow's second embedding, of the time that a step is aimed at."""

    def __post_init__(self) -> None:
        if sum(self.rope_axes) != self.head_dim or self.dim % self.head_dim:
            raise CheckpointError(
                f"heads of {self.head_dim} do not suit a width of {self.dim} and RoPE axes of {self.rope_axes}; "
                "name a folder whose config.json gives this model's axes_dims"
            )

    @property
    def max_caption_tokens(self) -> int:
        """On RoPE's first axis the padded caption has positions 1 to n, and the image has n + 1, which must fit."""
        return (self.rope_lengths[0] - 2) // TOKEN_MULTIPLE * TOKEN_MULTIPLE


class Stream(NamedTuple):
    """The residual stream `x + gate * rms(branch)`. The sum is left to the next norm, which reads x anyway."""

    x: Tensor
    branch: Tensor | None = None
    gate: Tensor | None = None

    def norm_into(self, total: Tensor, normed: Tensor, scale: Tensor, eps: float) -> None:
        ops.rms_affine(self.x, scale, eps, self.branch, self.gate, out=(total, normed), dtype=normed.dtype)

    def total(self, eps: float) -> Tensor:
        if self.gate is not None:  # Only the sum is wanted, so any scale will do.
            return ops.rms_affine(self.x, self.gate, eps, self.branch, self.gate)[0]
        return self.x if self.branch is None else ops.add(self.x, self.branch)

    def plus(self, hint: Tensor | None, eps: float) -> "Stream":
        return self if hint is None else Stream(self.total(eps), hint)

    def norm_for(self, projection: Projection, scale: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Operand]:
        return projection.norm(self.x, scale, eps, self.branch, self.gate, dtype)


class Joined(NamedTuple):
    """Streams whose tokens follow each other. Their norms write into one tensor, which saves concatenating."""

    streams: list[Stream]

    def norm_for(self, projection: Projection, scale: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Operand]:
        lengths = [len(stream.x) for stream in self.streams]
        x = self.streams[0].x.new_empty((sum(lengths), len(scale)))
        y = torch.empty_like(x, dtype=dtype)
        for stream, total, normed in zip(self.streams, x.split(lengths), y.split(lengths), strict=True):
            stream.norm_into(total, normed, scale, eps)
        return x, y


class Hints(NamedTuple):
    """What a ControlNet adds after each block."""

    for_refiners: list[Tensor | None]
    for_layers: Callable[[Stream, Tensor], Iterable[Tensor | None]]
    """Takes the refined picture and the caption, and yields the hints one by one, so that only one is in memory."""


class Nag(NamedTuple):
    """Normalised attention guidance. The main layers' tokens are then the negative caption, the image and the caption.

    With the image in the middle, each of the two attentions reads one run of tokens, and nothing is copied.
    """

    negative: Tensor
    """The refined negative caption, which is at least as long as the caption."""
    rope: Tensor
    """The RoPE table of all three."""
    scale: Tensor

    def attend(self, attend: Callable[[Tensor], Tensor], qkv: Tensor, caption_tokens: int) -> Tensor:
        own_rows = len(self.negative)
        positive, negative = attend(qkv[own_rows:]), attend(qkv[:-caption_tokens])
        return ops.nag(positive, negative, self.scale, own_rows, NAG_TAU, NAG_ALPHA)


# It gets a block's attention and its q, k and v, and returns the input of the out projection.
Steer = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


class BlockCall(Protocol):
    def __call__(self, stream: Stream | Joined, rope: Tensor, affine: Tensor, steer: Steer | None = None) -> Stream: ...


class Block:
    def __init__(self, config: DiTConfig, weights: Weights) -> None:
        count = config.dim // config.head_dim
        self.heads = ops.Heads(count, count, config.head_dim, QK_EPS)
        self.eps = config.eps
        self.precision = weights.precision
        self.qkv = weights.projection("qkv", 3 * config.dim, config.dim)
        self.qk_norm = weights.fp32("qk_norm", 2 * config.head_dim)
        self.out = weights.projection("out", config.dim, config.dim)
        self.gate_up = weights.projection("gate_up", 2 * config.ffn_dim, config.dim)
        self.down = weights.projection("down", config.dim, config.ffn_dim)

    def __call__(self, stream: Stream | Joined, rope: Tensor, affine: Tensor, steer: Steer | None = None) -> Stream:
        """affine: [4, dim], the weights of the block's four norms with any modulation folded in."""
        attention_scale, attention_gate, ffn_scale, ffn_gate = affine.unbind()
        precision = self.precision
        x, y = stream.norm_for(self.qkv, attention_scale, self.eps, precision.inner)
        y = ops.qkv_gemm(*self.qkv.operands(y), self.qk_norm, rope, self.heads, precision.scale)
        y = steer(self._attend, y) if steer else self._attend(y)
        y = ops.linear(*self.out.operands(y), 1 / precision.scale, precision.stream)
        x, y = self.gate_up.norm(x, ffn_scale, self.eps, y, attention_gate, precision.inner)
        y = ops.swiglu_gemm(*self.gate_up.operands(y), precision.scale)
        return Stream(x, ops.linear(*self.down.operands(y), 1 / precision.scale, precision.stream), ffn_gate)

    def _attend(self, qkv: Tensor) -> Tensor:
        q, k, v = self.heads.split(qkv)
        if self.precision.int8_attention:
            return ops.attention_int8(q, k, v)
        return ops.attention(q, k, v, dtype=self.precision.weights)


def dense(weights: Weights, name: str, features: int, depth: int, fp32: bool = False) -> tuple[Tensor, Tensor]:
    take = weights.fp32 if fp32 else weights.wide
    return take(f"{name}.weight", features, depth), take(f"{name}.bias", features)


def project(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x.to(weight.dtype), weight, bias)


def embed(x: Tensor, weight: Tensor, bias: Tensor, pad: Tensor, dtype: torch.dtype) -> Tensor:
    """Projects x, and pads it to a multiple of 32 with the learned pad token, which attention does not mask."""
    out = weight.new_empty((padded(len(x)), len(weight)))
    torch.addmm(bias, x.to(weight.dtype), weight.T, out=out[: len(x)])
    out[len(x) :] = pad
    return out.to(dtype)


class TimeEmbedding:
    def __init__(self, config: DiTConfig, weights: Weights, name: str) -> None:
        self.scale = config.time_scale
        self.first = dense(weights, f"{name}_in", config.time_hidden_dim, SINUSOIDS, fp32=True)
        self.second = dense(weights, f"{name}_out", config.time_dim, config.time_hidden_dim, fp32=True)

    def __call__(self, times: Tensor) -> Tensor:
        half = SINUSOIDS // 2
        frequencies = torch.exp(-math.log(10_000) * torch.arange(half, dtype=torch.float32, device=times.device) / half)
        angles = (times * self.scale)[:, None] * frequencies
        hidden = F.linear(torch.cat([angles.cos(), angles.sin()], dim=-1), *self.first)
        return F.linear(ops.silu(hidden), *self.second)


class Modulation:
    """All blocks' adaLN projections as one, and their norms' weights. Blocks that have no modulation come last."""

    def __init__(self, config: DiTConfig, weights: Weights, blocks: int, unmodulated: int = 0) -> None:
        self.dtype = weights.precision.wide
        self.weight = weights.matrix("modulation.weight", blocks * 4 * config.dim, config.time_dim)
        self.bias = weights.fp32("modulation.bias", blocks * 4 * config.dim)
        norms = weights.fp32("norms", (blocks + unmodulated) * 4 * config.dim).view(-1, 4, config.dim)
        self.norms, self.unmodulated = norms[:blocks], norms[blocks:]

    def __call__(self, time: Tensor) -> Tensor:
        """time: [steps, time_dim]. Returns each step's affines, [steps, blocks, 4, dim]."""
        affines = ops.add(ops.linear(time.to(self.dtype), self.weight), self.bias)
        affines = affines.view(len(time), *self.norms.shape)
        # Rows 0 and 2 are the scales of the attention and the FFN, and rows 1 and 3 are their gates.
        affines[:, :, 0::2].add_(1)
        affines[:, :, 1::2].tanh_()
        return affines.mul_(self.norms)


class DiT:
    def __init__(self, config: DiTConfig, weights: Weights) -> None:
        self.config = config
        self.stream_dtype = weights.precision.stream
        dim, refiners, time_dim = config.dim, config.refiner_layers, config.time_dim
        patch_dim = PATCH * PATCH * config.latent_channels

        def blocks(name: str, count: int, source: Weights = weights) -> list[BlockCall]:
            return [source.layer(f"{name}.{index}", functools.partial(Block, config)) for index in range(count)]

        self.rope = Rope(config.rope_axes, config.rope_lengths, config.rope_theta, weights.device)
        self.time = TimeEmbedding(config, weights, "time")
        self.target_time = TimeEmbedding(config, weights, "target_time") if config.is_twinflow else None
        self.modulation = Modulation(config, weights, refiners + config.layers, refiners)
        self.caption_norm = weights.fp32("caption_norm", config.text_dim)
        self.caption_in = dense(weights, "caption_in", dim, config.text_dim)
        self.caption_pad = weights.wide("caption_pad", dim)
        self.image_in = dense(weights, "image_in", dim, patch_dim)
        self.image_pad = weights.wide("image_pad", dim)
        # A caption is refined once and is short, so eight bits would save nothing there.
        exact = replace(weights, precision=replace(weights.precision, int8_attention=False))
        self.context_refiner = blocks("context_refiner", refiners, exact)
        self.noise_refiner = blocks("noise_refiner", refiners)
        self.layers = blocks("layers", config.layers)
        self.final_modulation = dense(weights, "final_modulation", dim, time_dim, fp32=True)
        self.image_out = dense(weights, "image_out", patch_dim, dim)

    def embed_caption(self, text: Tensor) -> Tensor:
        """text: [tokens, text_dim]. Returns [padded tokens, dim]."""
        _, normed = ops.rms_affine(text.to(self.caption_pad), self.caption_norm, self.config.eps)
        return embed(normed, *self.caption_in, self.caption_pad, self.stream_dtype)

    def refine_caption(self, embedded: Tensor) -> Tensor:
        """It depends on neither the picture nor the time, so the engine runs it once for each prompt."""
        stream, rope = Stream(embedded), self.rope(len(embedded))
        for block, affine in zip(self.context_refiner, self.modulation.unmodulated, strict=True):
            stream = block(stream, rope, affine)
        return stream.total(self.config.eps)

    def embed_times(self, times: Tensor) -> Tensor:
        """times: [steps], from 0 to 1. Returns [steps, time_dim]."""
        embedded = self.time(times)
        if self.target_time is None:
            return embedded
        # TwinFlow adds |target - time| * E(target - time). Every step is aimed at sigma 0, and its authors' code turns
        # that into the time sign(sigma) * (1 - sigma). So the target is 0, and not 1 as for any sigma just above 0.
        return embedded + times[:, None] * self.target_time(-times)

    def modulate(self, time: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each step's affines, and the scale of its final norm."""
        return self.modulation(time), 1 + F.linear(ops.silu(time), *self.final_modulation)

    def whole_step(
        self,
        patches: Tensor,
        embedded_caption: Tensor,
        rope: Tensor,
        time: Tensor,
        control: Callable[[Tensor, Tensor], Hints] | None = None,
    ) -> Tensor:
        """A step for a caller that keeps nothing from one step to the next. time: [1]."""
        affines, final_scale = self.modulate(self.embed_times(time))
        return self(patches, self.refine_caption(embedded_caption), rope, affines[0], final_scale[0], control)

    def step_with_nag(
        self, patches: Tensor, caption: Tensor, rope: Tensor, affines: Tensor, final_scale: Tensor, *nag: Tensor
    ) -> Tensor:
        """It takes the fields of a `Nag` one by one, since a graph's inputs are plain tensors."""
        return self(patches, caption, rope, affines, final_scale, nag=Nag(*nag))

    def __call__(
        self,
        patches: Tensor,
        caption: Tensor,
        rope: Tensor,
        affines: Tensor,
        final_scale: Tensor,
        control: Callable[[Tensor, Tensor], Hints] | None = None,
        nag: Nag | None = None,
    ) -> Tensor:
        """Returns the direction from noise to picture, in the shape of the patches: [tokens, 4 * latent_channels]."""
        tokens = len(patches)
        refiners = len(self.noise_refiner)
        eps = self.config.eps
        embedded = embed(patches, *self.image_in, self.image_pad, self.stream_dtype)
        stream = Stream(embedded)
        no_hints = Hints([None] * refiners, lambda *_: [None] * len(self.layers))
        hints = control(embedded, rope) if control else no_hints
        del embedded
        for block, affine, hint in zip(self.noise_refiner, affines[:refiners], hints.for_refiners, strict=True):
            stream = block(stream, rope[: len(stream.x)], affine).plus(hint, eps)
        layers = zip(self.layers, affines[refiners:], hints.for_layers(stream, caption), strict=True)
        # The captions join the image at the first layer.
        block_input: Stream | Joined = Joined([*([Stream(nag.negative)] if nag else []), stream, Stream(caption)])
        steer, first = None, 0
        if nag:
            steer, rope, first = functools.partial(nag.attend, caption_tokens=len(caption)), nag.rope, len(nag.negative)
        for block, affine, hint in layers:
            if nag and hint is not None:  # A ControlNet does not see the negative caption, and gives it no hint.
                hint = F.pad(hint, (0, 0, first, 0))
            block_input = stream = block(block_input, rope, affine, steer).plus(hint, eps)
        _, y = ops.rms_affine(stream.x, final_scale, eps, stream.branch, stream.gate, centred_eps=FINAL_EPS)
        return project(y[first : first + tokens], *self.image_out)
