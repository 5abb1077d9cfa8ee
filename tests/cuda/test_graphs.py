"""A capture that is interrupted, or runs out of memory, leaves the graphs usable."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from zimage.cuda.graphs import GraphCache
from zimage.transformer import graphs


@pytest.fixture
def simulated(monkeypatch):
    """Stands in for torch's graphs, with its rule that a pool can be shared only while one of its graphs lives."""
    state = SimpleNamespace(is_capturing=False, after_begin=None, at_end=None)
    living = weakref.WeakSet()

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert not state.is_capturing
            assert pool is None or any(graph.pool() is pool for graph in living), "use_count > 0"
            self.own_pool = pool or object()
            living.add(self)
            state.is_capturing = True
            if error := state.after_begin:
                state.after_begin = None
                raise error

        def capture_end(self):
            assert state.is_capturing
            state.is_capturing = False
            if error := state.at_end:
                state.at_end = None
                raise error

        def pool(self):
            return self.own_pool

        def replay(self):
            pass

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    return state


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    return torch.arange(4.0, device="cuda" if request.param == "cuda" else "cpu")


def doubles(error_in_capture=None):
    def function(x):
        y = 2 * x
        if error_in_capture and torch.cuda.is_current_stream_capturing():
            raise error_in_capture
        return y

    return function


def expect_a_graph(cache, x, key="step"):
    gc.collect()
    for _ in range(3):
        assert torch.equal(cache.run(key, doubles(), x), 2 * x)
    assert (key, x.shape) in cache.graphs


def test_ctrl_c_during_the_first_capture(x):
    cache = GraphCache(x.device)
    cache.run("step", doubles(), x)
    with pytest.raises(KeyboardInterrupt):
        cache.run("step", doubles(KeyboardInterrupt), x)
    expect_a_graph(cache, x)
    assert torch.rand(1, device=x.device) < 1  # An unfinished capture would have left the generator unusable.


def test_ctrl_c_just_as_a_capture_begins(simulated):
    cache, x = GraphCache(None), torch.ones(2)
    cache.run("step", doubles(), x)
    simulated.after_begin = KeyboardInterrupt
    simulated.at_end = RuntimeError("operation failed due to a previous error during capture")
    with pytest.raises(KeyboardInterrupt):
        cache.run("step", doubles(), x)
    expect_a_graph(cache, x)


@pytest.mark.parametrize("earlier_graph", [False, True])
def test_work_whose_graph_does_not_fit_runs_without_one(x, earlier_graph):
    cache, captures = GraphCache(x.device), []

    def hungry(x):
        y = 2 * x
        if torch.cuda.is_current_stream_capturing():
            captures.append(x.shape)
            if x.is_cuda:
                x.new_empty(1 << 42)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return y

    if earlier_graph:
        expect_a_graph(cache, x)
    for _ in range(6):
        assert torch.equal(cache.run("large", hungry, x), 2 * x)
    assert (len(captures), len(cache.graphs)) == (1, 0)
    expect_a_graph(cache, x)


def test_graphs_share_one_pool_as_they_come_and_go(x):
    cache, pools = GraphCache(x.device, capacity=2), set()
    for key in range(5):
        expect_a_graph(cache, x, key)
        pools |= {each.graph.pool() for each in cache.graphs.values()}
    assert len(pools) == 1


@pytest.mark.parametrize(("allocator", "captures"), [("native", 1), ("cudaMallocAsync", 0)])
def test_nothing_is_captured_with_the_allocator_that_aborts_on_a_failed_capture(
    simulated, monkeypatch, allocator, captures
):
    monkeypatch.setattr(graphs, "is_nvidia", lambda _: True)
    monkeypatch.setattr(graphs, "why_no_kernels", lambda _: None)
    monkeypatch.setattr(graphs, "card", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: allocator)
    runner, x, was_capturing = graphs.Graphs(torch.device("cpu")), torch.ones(2), []

    def network(x):
        was_capturing.append(simulated.is_capturing)
        return 2 * x

    for _ in range(3):
        assert torch.equal(runner.run(network, x), 2 * x)
    assert sum(was_capturing) == captures
