"""RMSNorm of every query and key head, then RoPE, in one pass."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.cuda.launch import kernel
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import ceil_div, float_sources, require_rows
from zimage.ops.core.op import Cost, Op, require
from zimage.ops.core.variants import Variant
from zimage.ops.rms_affine import rms

THREADS = 64
ITERATIONS = 3
SOURCES = float_sources("qk_norm_rope.cu", portable=True, ITERATIONS=ITERATIONS)


class Heads(NamedTuple):
    """The heads in a joined QKV product, and how they are normalised and rotated."""

    queries: int
    keys: int
    dim: int
    eps: float
    half_split: bool = False
    """Whether RoPE pairs value i with value i + dim / 2. Otherwise it pairs neighbours."""

    @property
    def width(self) -> int:
        return (self.queries + 2 * self.keys) * self.dim

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns views of q, k and v, each [tokens, heads, dim]."""
        q, k, v = torch.unflatten(qkv, 1, (-1, self.dim)).split_with_sizes([self.queries, self.keys, self.keys], 1)
        return q, k, v


def reference(qkv: Tensor, weights: Tensor, turns: Tensor, heads: Heads) -> Tensor:
    """Computes `rope(rms(head) * weight)` in place for the heads of q and k, rounded once.

    qkv: [tokens, heads.width]. weights: [2 * dim] FP32, for q and then k.
    turns: [tokens, dim / 2, 2] FP32, RoPE's cos and sin.
    """
    cos, sin = turns[:, None].unbind(-1)
    pairs, axis = ((2, -1), -2) if heads.half_split else ((-1, 2), -1)
    for x, weight in zip(heads.split(qkv)[:2], weights.chunk(2), strict=True):
        a, b = rms(x, weight, heads.eps).unflatten(-1, pairs).unbind(axis)
        x.copy_(torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2))
    return qkv


def require_tables(x: Tensor, weights: Tensor, turns: Tensor, heads: Heads) -> None:
    tokens = x.shape[0]
    require(turns.shape == (tokens, heads.dim // 2, 2) and weights.shape == (2 * heads.dim,), "the shapes differ")
    require(turns.is_contiguous(), "an operand is not contiguous")
    require_rows(x, weights, turns.view(tokens, -1), dtype=torch.float32)


def launch(qkv: Tensor, weights: Tensor, turns: Tensor, heads: Heads) -> Tensor:
    require(heads.dim in (16, 32, 64, 128, 256), "the head size is not a power of two from 16 to 256")
    require(qkv.shape[1] == heads.width, "the shapes differ")
    require_rows(qkv, qkv)
    require_tables(qkv, weights, turns, heads)
    q_width, k_width = heads.queries * heads.dim, heads.keys * heads.dim
    row_blocks = ceil_div(q_width + k_width, 8 * THREADS * ITERATIONS)
    kernel(SOURCES[Variant(qkv.dtype)][0], "qk_norm_rope", qkv.device)(
        len(qkv) * row_blocks,
        THREADS,
        *(qkv, qkv.stride(0), weights, turns, q_width, k_width, heads.dim, float(heads.eps), heads.half_split),
        row_blocks,
    )
    return qkv


def in_torch(qkv: Tensor, weights: Tensor, turns: Tensor, heads: Heads) -> Tensor:
    for x, weight in zip(heads.split(qkv)[:2], weights.chunk(2), strict=True):
        normed = F.rms_norm(x, [heads.dim], weight.to(x.dtype), heads.eps).to(turns.dtype)
        pairs = normed.unflatten(-1, (2, -1)).mT if heads.half_split else normed.unflatten(-1, (-1, 2))
        rotated = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.view_as_complex(turns)[:, None])
        x.copy_((rotated.mT if heads.half_split else rotated).flatten(-2))
    return qkv


def _cost(_: Tensor, qkv: Tensor, weights: Tensor, turns: Tensor, heads: Heads) -> Cost:
    return Cost(2 * sum(x.nbytes for x in heads.split(qkv)[:2]) + turns.nbytes)


def _case(name: str, tokens: int, heads: Heads, strided: bool = False) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        qkv = make.rows(tokens, heads.width, strided=strided)
        return qkv, make.factors(2 * heads.dim), make.rope(tokens, heads.dim), heads

    return Case(name, arguments, large=tokens > 1000)


qk_norm_rope = Op(
    "qk_norm_rope",
    "RMSNorm of each query and key head, then RoPE, in place",
    reference,
    launch,
    SOURCES,
    cases=(
        _case("1024x1024", 4128, Heads(30, 30, 128, 1e-5)),
        _case("text encoder", 13, Heads(32, 8, 128, 1e-6, half_split=True)),
        _case("one token", 1, Heads(1, 1, 16, 1e-5)),
        _case("small heads, half split", 5, Heads(2, 1, 16, 1e-6, half_split=True)),
        _case("strided, large eps", 33, Heads(3, 3, 64, 0.5), strided=True),
        _case("widest heads", 4, Heads(3, 3, 256, 1e-5)),
    ),
    in_torch=in_torch,
    cost=_cost,
    writes=0,
)
