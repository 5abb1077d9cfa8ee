"""How attention's queries and keys are divided among the multiprocessors."""

import importlib
import itertools
import random

import pytest
import torch

from zimage import ops
from zimage.conformance.timing import graphed
from zimage.cuda.card import card
from zimage.ops.attention import DURATIONS
from zimage.ops.attention_int8 import SM90_DURATIONS
from zimage.ops.attention_schedule import assign
from zimage.ops.attention_work import choose_work
from zimage.ops.core.cases import OperandMaker
from zimage.ops.core.variants import Variant

GPU = torch.device("cuda", 0)
# Each kernel's queries in a unit, its blocks in a worker, and its durations.
KERNELS = pytest.mark.parametrize(("unit", "cluster", "durations"), [(128, 2, DURATIONS), (64, 1, SM90_DURATIONS)])


def test_items_cover_every_query_and_little_more():
    for tokens in range(1, 9000, 61):
        work = choose_work(tokens, 30, 128)
        assert tokens <= 64 * (3 * work.tall_items + 2 * work.short_items) < tokens + 192


def pieces_of(worker, workers, assignment):
    """Yields (item, first key, end key) in the order in which the worker takes them."""
    schedule, tokens = assignment.schedule, assignment.work.tokens
    for wave in range(schedule.whole_waves):
        yield wave * workers + worker, 0, tokens
    start, end = schedule.cuts[worker], schedule.cuts[worker + 1]
    for item in reversed(range(start.item, end.item + bool(end.key))):
        yield item, start.key if item == start.item else 0, end.key if item == end.item else tokens


@KERNELS
def test_every_key_is_taken_once_and_handed_only_to_the_next_worker(unit, cluster, durations):
    rng = random.Random(0)
    for _ in range(150):
        tokens, heads = rng.randint(1, rng.choice([300, 2000, 9000])), rng.choice([1, 3, 30, 140])
        workers = rng.choice([2, 16, 78, 114, 132, 144]) // cluster
        assignment = assign(tokens, heads, unit, workers, durations)
        assert tokens <= unit * (3 * assignment.work.tall_items + 2 * assignment.work.short_items)
        taken = {item: [] for item in range(assignment.work.count)}
        for worker in range(workers):
            for item, first, end in pieces_of(worker, workers, assignment):
                assert first < end
                assert first % durations.keys == 0
                taken[item].append((worker, first, end))
        for (worker, first, cut), *rest in taken.values():
            assert first == 0
            assert rest == ([] if cut == tokens else [(worker + 1, cut, tokens)])
        assert assignment.has_handovers == any(len(pieces) > 1 for pieces in taken.values())


@KERNELS
def test_the_busiest_worker_gets_little_more_as_a_prompt_grows(unit, cluster, durations):
    workers = 132 // cluster

    def most_keys(tokens):
        assignment = assign(tokens, 30, unit, workers, durations)
        tall = 30 * assignment.work.tall_items
        shares = (pieces_of(worker, workers, assignment) for worker in range(workers))
        return max(sum((end - first) * (3 if item < tall else 2) for item, first, end in each) for each in shares)

    per_score = [most_keys(tokens) / tokens**2 for tokens in range(4128, 4641, 32)]
    assert max(per_score) < 1.06 * min(per_score)


@KERNELS
@pytest.mark.parametrize("multiprocessors", [78, 114, 132])
def test_a_small_case_has_handovers_on_every_hopper_card(unit, cluster, durations, multiprocessors):
    [case] = (case for case in ops.attention.cases if "share" in case.name)
    q, _, _ = case.arguments(OperandMaker(torch.device("cpu"), Variant(torch.bfloat16)))
    assert assign(*q.shape[:2], unit, multiprocessors // cluster, durations).has_handovers


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "durations"), [("attention", "DURATIONS"), ("attention_int8", "SM90_DURATIONS")])
def test_handovers_change_no_bit_however_often_a_graph_is_replayed(name, durations, monkeypatch):
    if card(GPU).sm != 90:
        pytest.skip("needs a Hopper card")
    module, op = importlib.import_module(f"zimage.ops.{name}"), ops.OPS[name]
    never_cut = getattr(module, durations)._replace(handover=1e6)
    torch.manual_seed(0)
    for tokens, size in itertools.product((900, 1056, 1217, 4256), (1, 4)):
        qkv = torch.zeros(3, tokens, 30, 128, dtype=torch.bfloat16, device=GPU)
        results = []
        with ops.policy(demand=True):
            op(*qkv)
            replay = graphed(GPU, lambda qkv=qkv, results=results: results.append(op(*qkv)))
            for _ in range(3):
                qkv.normal_(0, size)
                replay()
                with monkeypatch.context() as patch:
                    patch.setattr(module, durations, never_cut)
                    assert torch.equal(results[0], op(*qkv))
