"""Softmax attention."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from zimage.cuda.card import card, emulates_tensor_cores, is_amd, is_nvidia, lacks_bf16
from zimage.cuda.launch import kernel, tensor_map
from zimage.errors import InputError
from zimage.ops.attention_schedule import SCHEDULE_MACROS, AttentionSchedule, Cut, Durations, assign
from zimage.ops.attention_work import UNIT_QUERIES, Work
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import CLUSTER, half_sources, on_hopper, require_rows, whole_clusters
from zimage.ops.core.op import Cost, Op, require
from zimage.ops.core.variants import Variant

QUERIES = 192
KEYS = 96  # This divides 1056 and 4128. On an H100 it is 7% faster than 80 or 128.
# `short_run` was measured on an H200. The others are estimates.
DURATIONS = Durations(KEYS, short_run=0.73, piece=1, handover=1.5)
THREADS = 512
SHARED_BYTES = 217 * 1024
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# cuDNN is the fastest library, but it builds a plan for every length, which costs more than it saves on a short one.
CUDNN_MIN_TOKENS = 1024
# The most scores that the reference lets torch hold at once: one head's at 1024x1024. They take about 10 bytes each,
# which fits in the memory that the plan leaves for the feed-forward layer.
MAX_SCORES = 5 << 22


SOURCES = half_sources(
    "attention/sm90.cu",
    *(Work, Cut, AttentionSchedule),
    QUERIES=QUERIES,
    KEYS=KEYS,
    THREADS=THREADS,
    SHARED_BYTES=SHARED_BYTES,
    **SCHEDULE_MACROS,
)


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """q: [tokens, heads, dim]; k, v: [tokens, heads or a divisor, dim]. Returns [tokens, heads * dim].

    The products are taken in `dtype`, if that is narrower than the inputs and the device is no slower in it.
    """
    if not q.ndim == k.ndim == v.ndim == 3 or q.shape[2] != k.shape[2] or k.shape[:2] != v.shape[:2]:
        raise InputError(
            f"q, k and v must be [tokens, heads, dim], not {[list(x.shape) for x in (q, k, v)]}; from "
            "[batch, heads, tokens, dim], give each x[index].transpose(0, 1) in turn"
        )
    if dtype not in (None, q.dtype) and not emulates_tensor_cores(q.device):
        largest = v.abs().amax().clamp_min(1e-20)  # q and k are normalised, but v can pass FP16's range.
        return reference(q.to(dtype), k.to(dtype), (v / largest).to(dtype), causal).to(q.dtype) * largest
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    _, heads, tokens, _ = q.shape
    with sdpa_kernel(_backends(q, not causal and tokens >= CUDNN_MIN_TOKENS), set_priority=True):
        if causal or heads * tokens * k.shape[2] <= MAX_SCORES or _has_streaming_attention(q, k, v):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=k.shape[1] != heads)
        else:
            out = _in_pieces(q, k, v)
    return out[0].transpose(0, 1).flatten(1)


def _in_pieces(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attends one head at a time, and a long head in runs of queries. q, k, v: [1, heads, tokens, dim]."""
    heads_per_key = q.shape[1] // k.shape[1]
    run_length = max(1, MAX_SCORES // k.shape[2])
    heads = []
    for head, queries in enumerate(q.split(1, dim=1)):
        keys, values = (x.narrow(1, head // heads_per_key, 1) for x in (k, v))
        runs = [F.scaled_dot_product_attention(run, keys, values) for run in queries.split(run_length, dim=2)]
        heads.append(torch.cat(runs, dim=2))
    return torch.cat(heads, dim=1)


def require_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    require(q.shape == k.shape == v.shape and q.shape[2:] == (128,), "the kernel is for equal heads of 128")
    require(q.stride(1) == k.stride(1) == v.stride(1) == 128, "a token's heads are not side by side")
    require_rows(q, q, k, v)


def _has_streaming_attention(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Returns whether torch attends without holding all the scores."""
    if q.dtype == torch.bfloat16 and lacks_bf16(q.device):
        return False
    if is_amd(q.device):  # It depends on the card, the version of ROCm, and the size of a head.
        mask, dropout, causal, grouped = None, 0.0, False, k.shape[1] != q.shape[1]
        call = SDPAParams(q, k, v, mask, dropout, causal, grouped)
        return can_use_flash_attention(call) or can_use_efficient_attention(call)
    return q.device.type == "cpu" or is_nvidia(q.device)


def _backends(q: Tensor, long: bool) -> list[SDPBackend]:
    device = q.device
    if q.dtype == torch.bfloat16 and lacks_bf16(device):  # torch has no other there. An imitation must match that.
        return [SDPBackend.MATH]
    if is_nvidia(device) and card(device).imitated:  # cuDNN would use the real card's instructions.
        return BACKENDS if card(device).sm >= 80 else BACKENDS[1:]
    return [SDPBackend.CUDNN_ATTENTION, *BACKENDS] if is_nvidia(device) and long else BACKENDS


def launch(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    require(on_hopper(q.device), "the kernel is for Hopper")
    require(not causal, "the kernel has no mask")
    require(dtype in (None, q.dtype), "the operands' types differ")
    require_heads(q, k, v)
    tokens, heads, dim = q.shape
    out = q.new_empty((tokens, heads * dim))
    blocks = whole_clusters(q.device)
    assignment = assign(tokens, heads, UNIT_QUERIES * CLUSTER, blocks // CLUSTER, DURATIONS)
    schedule, _handovers = assignment.for_launch(q, blocks)
    kernel(SOURCES[Variant(q.dtype)][0], "attention", q.device, SHARED_BYTES)(
        blocks,
        THREADS,
        *(tensor_map(q.flatten(1), UNIT_QUERIES), tensor_map(k.flatten(1), KEYS), tensor_map(v.flatten(1), KEYS)),
        *(out, assignment.work, schedule),
    )
    return out


def exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype != torch.float64:
        return reference(q, k, v)
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


def attention_case(name: str, tokens: int, heads: int, size: float = 1) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        return tuple((size * make.normal(tokens, 3 * heads, 128)).to(make.dtype).chunk(3, dim=1))

    return Case(name, arguments, large=tokens > 1000, sensitivity=size)


attention = Op(
    "attention",
    "softmax attention; the kernel is for unmasked heads of 128",
    reference,
    launch,
    SOURCES,
    cases=(
        attention_case("512x512", 1056, 30),
        attention_case("1024x1024", 4128, 30, size=2),
        attention_case("a long prompt", 4256, 30),
        attention_case("one token", 1, 1),
        attention_case("a caption", 32, 30),
        attention_case("past every edge", 385, 3),
        attention_case("a last run of 40 keys", 232, 2),
        attention_case("a last run of 74 keys", 170, 2),
        attention_case("peaked", 500, 2, size=8),
        attention_case("several waves", 200, 140),
        attention_case("items that two blocks share", 390, 67),
    ),
    in_torch=exact_attention,
    roundings=2,
    cost=lambda _, q, k, *__: Cost(flop=4 * q.numel() * len(k)),
)
