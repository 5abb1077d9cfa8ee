"""Runs networks as CUDA graphs, on the NVIDIA cards that have our kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from zimage import ops
from zimage.cuda.card import card, is_nvidia, why_no_kernels
from zimage.cuda.graphs import GraphCache


def can_capture(device: torch.device) -> bool:
    # We have never run HIP's graphs, and no check at first use covers them.
    if not is_nvidia(device) or why_no_kernels(device):
        return False
    # With cudaMallocAsync, which ComfyUI chooses, a capture that fails aborts the whole process.
    return torch.cuda.get_allocator_backend() != "cudaMallocAsync"


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cache = GraphCache(device) if can_capture(device) else None

    def turn_off(self) -> None:
        self.cache = None

    def clear(self) -> None:
        if self.cache:
            self.cache.clear()

    def run(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        policy = ops.current_policy()
        if self.cache is None or not policy.kernels:
            return network(*inputs)
        return self.cache.run((network, policy, card(self.device)), network, *inputs)
