"""Softmax attention."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zimage.cuda.card import is_nvidia
from zimage.cuda.launch import kernel, tensor_map
from zimage.ops.core.cases import Case, Draw
from zimage.ops.core.launching import bf16_sources, hopper_source, on_hopper, require_rows, whole_clusters
from zimage.ops.core.op import Cost, Op, require

QUERIES = 192
KEYS = 96  # This divides 1056 and 4128. At 4128 on an H100 it takes 394 us, against 424 for 80 or 128.
THREADS = 512
SHARED_BYTES = 217 * 1024
SOURCE = hopper_source("attention.cu", QUERIES=QUERIES, KEYS=KEYS, THREADS=THREADS, SHARED_BYTES=SHARED_BYTES)
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# cuDNN is the fastest of the libraries, but it builds a plan for every length, which a short sequence never repays.
CUDNN_MIN_TOKENS = 1024
MAX_SCORES = 1 << 28


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """q: [tokens, heads, dim]; k, v: [tokens, heads or a divisor, dim]. Returns [tokens, heads * dim].

    The products are taken in `dtype`, if that is narrower than the inputs.
    """
    if dtype not in (None, q.dtype):
        largest = v.abs().amax().clamp_min(1e-20)  # q and k are normalised, but v can pass FP16's range.
        return reference(q.to(dtype), k.to(dtype), (v / largest).to(dtype), causal).to(q.dtype) * largest
    tokens, heads, _ = q.shape
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    cudnn = is_nvidia(q.device) and not causal and tokens >= CUDNN_MIN_TOKENS
    # Elsewhere torch may hold all the scores at once, so the queries go in runs.
    streams = causal or q.device.type == "cpu" or is_nvidia(q.device)
    runs = q.split(max(1, tokens if streams else MAX_SCORES // (heads * tokens)), dim=2)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *BACKENDS] if cudnn else BACKENDS, set_priority=True):
        grouped = k.shape[1] != heads
        outs = [F.scaled_dot_product_attention(run, k, v, is_causal=causal, enable_gqa=grouped) for run in runs]
    return (outs[0] if len(outs) == 1 else torch.cat(outs, dim=2))[0].transpose(0, 1).flatten(1)


def launch(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    tokens, heads, dim = q.shape
    require(on_hopper(q.device), "the kernel is for Hopper")
    require(not causal and dim == 128 and q.shape == k.shape == v.shape, "the kernel is for unmasked heads of 128")
    require(dtype in (None, q.dtype), "the operands' types differ")
    require(q.stride(1) == k.stride(1) == v.stride(1) == dim, "a token's heads are not side by side")
    require_rows(q, q, k, v)
    out = q.new_empty((tokens, heads * dim))
    kernel(SOURCE, "attention", q.device, SHARED_BYTES)(
        whole_clusters(q.device),
        THREADS,
        *(tensor_map(q.flatten(1), QUERIES), tensor_map(k.flatten(1), KEYS), tensor_map(v.flatten(1), KEYS)),
        *(out, tokens, heads),
    )
    return out


def _plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype != torch.float64:
        return reference(q, k, v)
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


def _case(name: str, tokens: int, heads: int, size: float = 1) -> Case:
    def arguments(draw: Draw) -> tuple[object, ...]:
        return tuple((size * draw.normal(tokens, 3 * heads, 128)).to(draw.dtype).chunk(3, dim=1))

    return Case(name, arguments, large=tokens > 1000, sensitivity=size)


attention = Op(
    "attention",
    "softmax attention; the kernel is for unmasked heads of 128",
    reference,
    launch,
    bf16_sources(SOURCE),
    cases=(
        _case("512x512", 1056, 30),
        _case("1024x1024", 4128, 30, size=2),
        _case("one token", 1, 1),
        _case("a caption", 32, 30),
        _case("past every edge", 385, 3),
        _case("peaked", 500, 2, size=8),
        _case("several waves", 200, 140),
    ),
    plain=_plain,
    roundings=2,
    cost=lambda _, q, k, *__: Cost(flop=4 * q.numel() * len(k)),
)
