"""The floor: one step's library calls with nothing between them, replayed as a CUDA graph.

32 blocks, each four cuBLAS BF16 products and one cuDNN attention, over weights too large for L2.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zimage.engine.observers import StepTimer

BLOCKS, DIM, FFN_DIM, HEADS = 32, 3840, 10_240, 30
PRODUCTS = ((3 * DIM, DIM), (DIM, DIM), (2 * FFN_DIM, DIM), (DIM, FFN_DIM))


def _normal(*shape: int, size: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, size)


def step_flop(tokens: int) -> int:
    return BLOCKS * (2 * tokens * sum(rows * depth for rows, depth in PRODUCTS) + 4 * tokens**2 * DIM)


class Floor:
    def __init__(self, tokens: int) -> None:
        self.weights = [[_normal(*shape, size=shape[1] ** -0.5) for shape in PRODUCTS] for _ in range(4)]
        self.inputs = {depth: _normal(tokens, depth) for depth in (DIM, FFN_DIM)}
        self.graph = torch.cuda.CUDAGraph()
        self._step()
        with torch.cuda.graph(self.graph):
            self._step()

    def _step(self) -> None:
        for block in range(BLOCKS):
            qkv, *others = self.weights[block % len(self.weights)]
            q, k, v = F.linear(self.inputs[DIM], qkv).view(1, -1, 3, HEADS, DIM // HEADS).permute(2, 0, 3, 1, 4)
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                F.scaled_dot_product_attention(q, k, v)
            for weight in others:
                F.linear(self.inputs[weight.shape[1]], weight)

    def step_seconds(self, steps: int) -> list[float]:
        with (timer := StepTimer()).sampling(torch.device("cuda"), steps):
            for _ in range(steps):
                self.graph.replay()
                timer.mark()
        return timer.seconds()
