"""A timing's verdict is kept on disk only if no other program used the card."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from simulated_card import SimulatedCard

from zimage.ops.core import autotune

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Clock:
    """The time on a simulated card, in ms. A kernel on an idle stream first waits `wait_ms` for its turn."""

    def __init__(self, gpu, monkeypatch):
        self.now, self.wait_ms = 0.0, 0.02
        gpu.stream.synchronize = lambda: self.spend(self.wait_ms)
        gpu.stream.record_event = lambda _: SimpleNamespace(at=(at := self.now), elapsed_time=lambda end: end.at - at)
        monkeypatch.setattr(torch.cuda, "Event", lambda **_: None)
        monkeypatch.setattr(autotune, "time", SimpleNamespace(perf_counter=lambda: self.now / 1000))

    def spend(self, ms):
        self.now += ms

    def rival(self, *times_ms):
        times = itertools.cycle(times_ms)
        return lambda: self.spend(next(times))


@pytest.mark.parametrize(
    ("ours", "library", "wait_ms", "is_kept"),
    [
        ([3.0], [2.0], 0.02, True),
        ([90, 3.0, 3.1, 3.3, 3.0], [200, 2.0, 2.1, 2.0, 2.9], 0.02, True),  # The first runs load the kernels.
        ([3.0], [2.0], 2.2, False),
        ([3.0, 4.5, 4.1, 5.0, 3.2], [2.0], 0.02, False),
        ([3.0], [2.0, 3.5, 2.9, 4.0, 2.2], 0.02, False),
    ],
)
def test_a_verdict_from_a_busy_card_holds_only_for_its_process(monkeypatch, tmp_path, ours, library, wait_ms, is_kept):
    clock = Clock(SimulatedCard(monkeypatch, tmp_path, sm=89), monkeypatch)
    monkeypatch.setattr(autotune, "_verdicts", {})
    clock.wait_ms = wait_ms
    assert not autotune.kernel_wins(CPU, "shape", clock.rival(*ours), clock.rival(*library))
    on_an_idle_card = CPU, "shape", clock.rival(1.0), clock.rival(2.0)
    assert not autotune.kernel_wins(*on_an_idle_card)
    autotune._verdicts.clear()  # As in a new process.
    assert autotune.kernel_wins(*on_an_idle_card) != is_kept


@pytest.mark.gpu
def test_another_program_on_the_card_is_noticed():
    program = """if True:
        import itertools, torch
        x = torch.ones(8192, 8192, device="cuda")
        for index in itertools.count():
            x @ x
            if index == 3:
                print(flush=True)"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert autotune._is_busy(GPU)
        finally:
            other.kill()
