"""The VAE's attention, whose one head is too wide for the libraries' fast kernels."""

import torch
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel, tensor_map
from zimage.ops.attention import attention, exact_attention
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import CLUSTER, HALF_TYPES, ceil_div, hopper_source, on_hopper, require_rows
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import FLOATS, TYPE_NAMES, Variant

DIM = 512
QUERIES = 64
SM80 = {"QUERIES": QUERIES, "KEYS": 32, "THREADS": 256, "SHARED_BYTES": 81 * 1024}
SM90 = {"QUERIES": QUERIES, "KEYS": 64, "THREADS": 512, "SHARED_BYTES": 225 * 1024}


def _sources(dtype: torch.dtype) -> tuple[Source, ...]:
    return (
        Source.of(
            "attention/wide_sm80.cu", oldest_sm=80, hopper_only=False, portable=False, OPERAND=TYPE_NAMES[dtype], **SM80
        ),
        hopper_source("attention/wide_sm90.cu", OPERAND=TYPE_NAMES[dtype], **SM90),
    )


SOURCES = {Variant(dtype): _sources(dtype) if dtype in HALF_TYPES else () for dtype in FLOATS}


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q, k, v: [tokens, 1, dim]. Returns [tokens, dim]."""
    return attention.reference(q, k, v)


def launch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    require(q.shape == k.shape == v.shape and q.shape[1:] == (1, DIM), f"the kernel is for one head of {DIM}")
    q, k, v = q[:, 0], k[:, 0], v[:, 0]
    require_rows(q, q, k, v)
    mma_sync, wgmma = SOURCES[Variant(q.dtype)]
    require(mma_sync.runs_on(card(q.device).sm), "the kernel needs SM80")
    tokens, out = len(q), q.new_empty(q.shape)
    if on_hopper(q.device):
        blocks = CLUSTER * ceil_div(tokens, CLUSTER * QUERIES)
        maps = tensor_map(k, SM90["KEYS"]), tensor_map(v, SM90["KEYS"] // 2)
        kernel(wgmma, "wide_attention", q.device, SM90["SHARED_BYTES"])(
            blocks, SM90["THREADS"], q, q.stride(0), *maps, out, tokens
        )
    else:
        kernel(mma_sync, "wide_attention", q.device, SM80["SHARED_BYTES"])(
            ceil_div(tokens, QUERIES), SM80["THREADS"], q, q.stride(0), k, k.stride(0), v, v.stride(0), out, tokens
        )
    return out


def _case(name: str, tokens: int, size: float = 1) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        return tuple(make.noise(tokens, 3, DIM, size=size).chunk(3, dim=1))

    return Case(name, arguments, large=tokens > 1000, sensitivity=size)


wide_attention = Op(
    "wide_attention",
    "the VAE's softmax attention; the kernels are for one head of 512",
    reference,
    launch,
    SOURCES,
    cases=(
        _case("1024x1024", 16_384, size=2),
        _case("one token", 1),
        _case("two runs of keys", 128),
        _case("past every edge", 385),
        _case("peaked", 480, size=6),
    ),
    in_torch=exact_attention,
    roundings=2,
    cost=attention.cost,
)
