"""Softmax attention whose two products take eight bits. kernels/attention/int8.cuh describes the scheme."""

import ctypes
import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel
from zimage.errors import InputError
from zimage.formats.codec import encode_scaled
from zimage.ops.attention import attention, attention_case, exact_attention, require_heads
from zimage.ops.attention_schedule import SCHEDULE_MACROS, AttentionSchedule, Cut, Durations, assign
from zimage.ops.attention_work import UNIT_QUERIES, Work, choose_work
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import (
    HALF_TYPES,
    SM75_SHARED_BYTES,
    TENSOR_CORE_SM,
    ceil_div,
    hopper_source,
    multiprocessors,
    on_hopper,
)
from zimage.ops.core.op import Op, require
from zimage.ops.core.variants import FLOATS, TYPE_NAMES, Variant

KEYS = 128
MEAN_SAMPLES = 64
# A set bit flips the sign of its channel. Without that, the rotation would gather a constant head into one value.
SIGNS = (0x5A3C96E1, 0xC7183B6D, 0x2E94F1A8, 0x9B6750D3)
TILE_BYTES = 32 * 1024
# The number of blocks that find the range of each head's values.
PARTS = 8
STATISTICS_BYTES = (2 * PARTS + 1) * 128 * 4
TILE_THREADS = 256
UNIT_THREADS = 2 * UNIT_QUERIES
# From this architecture on, the mma.sync kernel has registers only for short items: see work.cuh.
FIRST_SHORT_SM = 100
SHARED_BYTES = 88 * 1024
SM90_SHARED_BYTES = 153 * 1024
SM90_DURATIONS = Durations(KEYS, short_run=0.85, piece=1.5, handover=1)
# The most scores that the reference holds at once.
MAX_SCORES = 1 << 26


class Quantized(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("tiles", "key_scales", "lowest", "steps")]


def _rotation(dim: int, device: torch.device) -> Tensor:
    """Returns Sylvester's Hadamard matrix with our signs. If `dim` is no power of two, it is block-diagonal.

    Nothing is copied from the host, which a CUDA graph forbids.
    """
    group = math.gcd(dim, 128)
    pair = 1 - 2 * torch.arange(2.0, device=device).diag()
    hadamard = functools.reduce(torch.kron, [pair] * (group.bit_length() - 1), torch.eye(dim // group, device=device))
    channels = torch.arange(dim, device=device)
    words = torch.cat([channels.new_full([32], word) for word in SIGNS])
    sign_bits = (words[channels % 128] >> (channels % 32)) & 1
    signs = 1 - 2 * sign_bits
    return signs[:, None] * hadamard / group**0.5


def _rounded(x: Tensor, *axes: int) -> Tensor:
    """Returns x after a round trip through INT8, with one scale over `axes`."""
    codes, scale = encode_scaled(x, "int8", axes)
    return codes * scale


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q, k, v: [tokens, heads, dim]. Returns [tokens, heads * dim]. It rounds where the kernels do."""
    if q.ndim != 3 or not q.shape == k.shape == v.shape:
        raise InputError(f"q, k and v must all be [tokens, heads, dim], not {[list(x.shape) for x in (q, k, v)]}")
    tokens, heads, dim = q.shape
    rotation = _rotation(dim, q.device)
    places = torch.arange(KEYS * ceil_div(tokens, KEYS), device=q.device)
    padded = places.clamp(max=tokens - 1)
    mean = k[places[:MEAN_SAMPLES] * tokens // MEAN_SAMPLES].float().mean(0)
    queries = _rounded(q.float() @ rotation, -1)
    # A tile has four scales for each head, and its key j uses scale (j % 16) // 4.
    keys = _rounded(((k[padded] - mean) @ rotation).view(-1, KEYS // 16, 4, 4, heads, dim), 1, 3, 5)
    lowest, highest = v.float().aminmax(dim=0)
    step = (highest - lowest) / 255
    # Each channel of the values is rounded to 255 steps from its lowest to its highest.
    values = lowest + step * ((v[padded] - lowest) / step.clamp_min(torch.finfo().tiny)).round()
    outs = []
    for some in queries.split(max(1, MAX_SCORES // (heads * len(places)))):
        scores = torch.einsum("qhd,khd->hqk", some, keys.flatten(0, 3)).unflatten(2, (-1, KEYS)) / dim**0.5
        tile_max = scores.amax(3, keepdim=True)
        # p is rounded to a byte, relative to the largest score in its tile.
        p = (255 * (scores - tile_max).exp()).round() * (tile_max - tile_max.amax(2, keepdim=True)).exp()
        p = p.flatten(2) * (places < tokens)
        outs.append(torch.einsum("hqk,khd->qhd", p / p.sum(2, keepdim=True), values))
    return torch.cat(outs).flatten(1).to(q.dtype)


@functools.cache
def _sources(dtype: torch.dtype) -> tuple[Source, Source, Source]:
    macros: dict[str, Any] = {"ELEMENT": TYPE_NAMES[dtype], "KEYS": KEYS, "TILE_BYTES": TILE_BYTES}
    macros |= {"UNIT_QUERIES": UNIT_QUERIES, "FIRST_SHORT_SM": FIRST_SHORT_SM}
    macros |= {f"SIGNS_{index}": hex(word) for index, word in enumerate(SIGNS)}
    tiles_macros = {"THREADS": TILE_THREADS, "MEAN_SAMPLES": MEAN_SAMPLES, "PARTS": PARTS, **macros}
    mma_sync_macros = {"SHARED_BYTES": SHARED_BYTES, "SM75_SHARED_BYTES": SM75_SHARED_BYTES, **macros}
    wgmma_macros = {"CLUSTER": 1, "OPERAND": "i8", "SHARED_BYTES": SM90_SHARED_BYTES, **SCHEDULE_MACROS, **macros}
    oldest = TENSOR_CORE_SM[dtype]  # The rotation is a product in this type.
    return (
        Source.of(
            "attention/int8_tiles.cu", Quantized, oldest_sm=oldest, STATISTICS_BYTES=STATISTICS_BYTES, **tiles_macros
        ),
        Source.of("attention/int8_sm75.cu", Work, oldest_sm=oldest, **mma_sync_macros),
        hopper_source("attention/int8_sm90.cu", Work, Cut, AttentionSchedule, **wgmma_macros),
    )


def _quantize(source: Source, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Returns the fields of `Quantized`."""
    tokens, heads, dim = k.shape
    count = ceil_div(tokens, KEYS)
    statistics = k.new_empty((heads, STATISTICS_BYTES), dtype=torch.uint8)
    tiles = k.new_empty((heads, count, TILE_BYTES), dtype=torch.uint8)
    fields = tiles, *(k.new_empty((heads, size), dtype=torch.float32) for size in (4 * count, dim, dim))
    inputs = k, k.stride(0), v, v.stride(0), statistics
    kernel(source, "attention_statistics", k.device)((PARTS + 1, heads), TILE_THREADS, *inputs, tokens)
    quantized = Quantized(*map(Tensor.data_ptr, fields))
    kernel(source, "attention_tiles", k.device)((count, 2 * heads), TILE_THREADS, *inputs, quantized, tokens)
    return fields


def launch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    require_heads(q, k, v)
    tokens, heads, dim = q.shape
    quantizer, mma_sync, wgmma = _sources(q.dtype)
    require(quantizer.runs_on(card(q.device).sm), f"the card has no tensor cores for {q.dtype}")
    fields = _quantize(quantizer, k, v)
    out = q.new_empty((tokens, heads * dim))
    quantized = Quantized(*map(Tensor.data_ptr, fields))
    if on_hopper(q.device):
        _wgmma(wgmma, q, quantized, out)
    else:
        _mma_sync(mma_sync, q, quantized, out)
    return out


def _wgmma(source: Source, q: Tensor, quantized: Quantized, out: Tensor) -> None:
    tokens, heads, _ = q.shape
    blocks = multiprocessors(q.device)
    assignment = assign(tokens, heads, UNIT_QUERIES, blocks, SM90_DURATIONS)
    schedule, _handovers = assignment.for_launch(q, blocks)
    kernel(source, "attention_int8", q.device, SM90_SHARED_BYTES)(
        blocks, 3 * UNIT_THREADS, q, q.stride(0), quantized, out, assignment.work, schedule
    )


def _mma_sync(source: Source, q: Tensor, quantized: Quantized, out: Tensor) -> None:
    tokens, heads, _ = q.shape
    gpu = card(q.device)
    if 80 <= gpu.target.sm < FIRST_SHORT_SM:
        units, work = 3, choose_work(tokens, heads, multiprocessors(q.device))
    else:
        units, work = 2, Work(tokens, heads, 0, ceil_div(tokens, 2 * UNIT_QUERIES))
    kernel(source, "attention_int8", q.device, SHARED_BYTES if gpu.sm >= 80 else SM75_SHARED_BYTES)(
        work.count, units * UNIT_THREADS, q, q.stride(0), quantized, out, work
    )


def outlier_heads(make: OperandMaker, tokens: int, heads: int) -> tuple[Tensor, ...]:
    """Returns q, k and v with a large mean and outlier channels in k, and with large and uneven v."""
    q, k, v = make.normal(3, tokens, heads, 128)
    k[..., 5::37] *= 8
    v *= 300 * make.factors(heads, 128) ** 2
    return tuple(x.to(make.dtype) for x in (q, k + 10 * make.normal(heads, 128), v))


def _all_alike(make: OperandMaker) -> tuple[Tensor, ...]:
    q, k, v = make.noise(3, 130, 2, 128)
    return 0 * q, 0 * k + 1, v + 1


attention_int8 = Op(
    "attention_int8",
    "softmax attention with both products in eight bits; the kernels are for heads of 128",
    reference,
    launch,
    {Variant(dtype): _sources(dtype) if dtype in HALF_TYPES else () for dtype in FLOATS},
    cases=(
        *(case for case in attention.cases if case.name != "peaked"),
        # An error in a score grows with the sizes of both q and k. Far past these, the largest score is lost.
        replace(attention_case("peaked", 500, 2, size=3), sensitivity=3 * 3),
        Case("outliers", lambda make: outlier_heads(make, 300, 2), sensitivity=4),
        Case("equal scores", _all_alike),
    ),
    in_torch=exact_attention,
    approximation=0.05,
    cost=attention.cost,
)
