"""CUDA graphs for work that is quicker to run than to launch."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    """torch.cuda.graph would also collect garbage and empty the allocator's cache, which costs more than a capture."""
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class GraphCache:
    """The most recently used graphs of a device. They share a memory pool, so only one may run at a time."""

    def __init__(self, device: torch.device, capacity: int = 8) -> None:
        self.capacity = capacity
        self.stream = torch.cuda.Stream(device)
        self.clear()

    def clear(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()  # A pool cannot be reused once its last graph is gone.
        self.graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self.seen_once: OrderedDict[Hashable, None] = OrderedDict()

    def run(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Returns `function(*inputs)`, from a graph if these shapes have come before. `key` names the function.

        The first call with a shape runs without a graph. That loads its kernels, and a shape that comes only once is
        never captured. Each thread needs a first call of its own, since it sets up cuBLAS and cuDNN for itself, which
        is forbidden during a capture.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        if key not in self.graphs:
            sighting = (key, threading.current_thread())
            if sighting not in self.seen_once:
                self._remember(self.seen_once, sighting, None)
                return function(*inputs)
            del self.seen_once[sighting]
            self._remember(self.graphs, key, self._capture(function, inputs))
        self.graphs.move_to_end(key)
        entry = self.graphs[key]
        for fixed, tensor in zip(entry.inputs, inputs, strict=True):
            fixed.copy_(tensor)
        entry.graph.replay()
        return entry.output.clone()  # The next graph to run may reuse this memory.

    def _remember(self, entries: OrderedDict[Hashable, Any], key: Hashable, value: _Graph | None) -> None:
        entries[key] = value
        if len(entries) > self.capacity:
            entries.popitem(last=False)

    def _capture(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        fixed = [tensor.clone() for tensor in inputs]
        with torch.cuda.stream(self.stream), capturing(graph, self.pool):
            output = function(*fixed)
        return _Graph(graph, fixed, output)
