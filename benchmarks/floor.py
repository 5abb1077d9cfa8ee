"""The floor: one step's library calls with nothing between them, replayed as a CUDA graph.

32 blocks, each four cuBLAS BF16 products and one cuDNN attention, over weights too large for L2.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zimage.engine import StepTimer
from zimage.formats.codec import encode

BLOCKS, DIM, FFN_DIM, HEADS = 32, 3840, 10_240, 30
PRODUCTS = ((3 * DIM, DIM), (DIM, DIM), (2 * FFN_DIM, DIM), (DIM, FFN_DIM))


def normal(*shape: int, size: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, size)


def step_flop(tokens: int) -> int:
    return BLOCKS * (2 * tokens * sum(rows * depth for rows, depth in PRODUCTS) + 4 * tokens**2 * DIM)


class Floor:
    def __init__(self, tokens: int) -> None:
        self.weights = [[self.weight(*shape) for shape in PRODUCTS] for _ in range(4)]
        self.inputs = {depth: normal(tokens, depth) for depth in (DIM, FFN_DIM)}
        self.graph = torch.cuda.CUDAGraph()
        self._step()
        with torch.cuda.graph(self.graph):
            self._step()

    def weight(self, rows: int, depth: int) -> Any:
        return normal(rows, depth, size=depth**-0.5)

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        return F.linear(x, weight)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v)

    def _step(self) -> None:
        for block in range(BLOCKS):
            qkv, *others = self.weights[block % len(self.weights)]
            self.attention(
                *self.linear(self.inputs[DIM], qkv).view(1, -1, 3, HEADS, DIM // HEADS).permute(2, 0, 3, 1, 4)
            )
            for weight, (_, depth) in zip(others, PRODUCTS[1:], strict=True):
                self.linear(self.inputs[depth], weight)

    def step_seconds(self, steps: int) -> list[float]:
        with (timer := StepTimer()).sampling(torch.device("cuda"), steps):
            for _ in range(steps):
                self.graph.replay()
                timer.mark()
        return timer.seconds()


class KitchenFloor(Floor):
    """The same calls in comfy-kitchen's eight bits, which are ComfyUI's kernels. Each quantises its own input."""

    def weight(self, rows: int, depth: int) -> Any:
        return encode(super().weight(rows, depth), "int8")

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        import comfy_kitchen

        return comfy_kitchen.int8_linear(x, *weight, convrot=True)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        import comfy_kitchen

        return comfy_kitchen.int8_attention(q, k, v)
