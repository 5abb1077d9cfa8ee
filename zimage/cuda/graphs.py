"""CUDA graphs for work that is quicker to run than to launch."""

import contextlib
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zimage.errors import is_out_of_memory


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    """torch.cuda.graph would also collect garbage and empty the allocator's cache, which costs more than a capture."""
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")  # A Ctrl-C during this call is raised after it.
        yield
    except BaseException:
        if torch.cuda.is_current_stream_capturing():
            # The graph is not wanted, so torch's complaints that it is empty or broken must not hide the first error.
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
                graph.capture_end()
        raise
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
        self.graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self.seen_once: OrderedDict[Hashable, None] = OrderedDict()
        self.too_large: OrderedDict[Hashable, None] = OrderedDict()

    def run(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Returns `function(*inputs)`, from a graph if these shapes have come before. `key` names the function.

        The first call with a shape runs without a graph. That loads its kernels, and a shape that comes only once is
        never captured. Each thread needs a first call of its own, since it sets up cuBLAS and cuDNN for itself, which
        is forbidden during a capture.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        if key not in self.graphs:
            sighting = (key, threading.current_thread())
            if sighting not in self.seen_once or key in self.too_large:
                self._remember(self.seen_once, sighting, None)
                return function(*inputs)
            del self.seen_once[sighting]
            if not (captured := self._capture(function, inputs)):
                # A graph cannot use the memory that torch has cached, so the same work may still fit without one.
                self.graphs.clear()
                self._remember(self.too_large, key, None)
                return function(*inputs)
            self._remember(self.graphs, key, captured)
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

    def _capture(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> _Graph | None:
        """Returns None if memory runs out."""
        # A pool cannot be used again once its last graph is gone, so it is only ever taken from a graph that is kept.
        pool = next((kept.graph.pool() for kept in self.graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        try:
            fixed = [tensor.clone() for tensor in inputs]
            with torch.cuda.stream(self.stream), capturing(graph, pool):
                output = function(*fixed)
        except RuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise
        return _Graph(graph, fixed, output)
