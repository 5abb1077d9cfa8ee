"""SwiGLU on the two halves of a product: what follows cuBLAS where `swiglu_gemm` has no kernel."""

import torch.nn.functional as F
from torch import Tensor

from zimage.cuda.launch import kernel
from zimage.ops.cases import Case
from zimage.ops.op import Op, ceil_div, require, require_rows, row_sources

SOURCES = row_sources("swiglu.cu")
THREADS = 256


def reference(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, rounded once. gate_up: [tokens, 2 * features], the gate first."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def launch(gate_up: Tensor) -> Tensor:
    require_rows(gate_up, gate_up)
    require(gate_up.shape[1] % 16 == 0, "the width is not a multiple of 8")
    tokens, features = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty((tokens, features))
    kernel(SOURCES[gate_up.dtype], "swiglu", gate_up.device)(
        (tokens, ceil_div(features, 8 * THREADS)), THREADS, gate_up, gate_up.stride(0), out, features
    )
    return out


swiglu = Op(
    "swiglu",
    reference,
    launch,
    tuple(SOURCES.values()),
    dtypes=tuple(SOURCES),
    cases=(
        Case("1024x1024", lambda draw: (draw.rows(4128, 20480),), large=True),
        Case("one short row", lambda draw: (draw.rows(1, 16),)),
        Case("past a block, strided", lambda draw: (draw.rows(5, 4112, strided=True),)),
        Case("saturated", lambda draw: (draw.rows(5, 512, size=150),)),
    ),
)
