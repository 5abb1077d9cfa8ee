"""A card on the CPU. The launchers run as they do on a GPU, and each kernel is a Python function, or does nothing."""

import functools
from collections import defaultdict
from types import SimpleNamespace

import torch

from zimage import notices
from zimage.cuda import card, launch, verdicts
from zimage.ops.core import op, proof


class SimulatedCard:
    def __init__(self, monkeypatch, cache, sm=90):
        self.card = card.Card("a simulated card", sm, 132)
        self.kernels = defaultdict(lambda: lambda *_: None)
        """Each entry point's function, which gets the launch's arguments."""
        self.built, self.launched = set(), []
        self.is_capturing = False
        self.monkeypatch = monkeypatch
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        monkeypatch.setattr(op, "why_no_kernels", lambda _: None)
        monkeypatch.setattr(card, "_card", lambda *_: self.card)
        monkeypatch.setattr(launch, "_kernel", self._build)
        monkeypatch.setattr(launch, "_tensor_map", lambda *_: None)
        monkeypatch.setattr(proof, "_is_capturing", lambda _: self.is_capturing)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing)
        stream = SimpleNamespace(synchronize=lambda: None, record_event=lambda: stream)
        self.stream = stream
        monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: stream)
        self.restart()

    def restart(self):
        """Forgets all that a new process would not know."""
        self.monkeypatch.setattr(verdicts, "_known", {})
        self.monkeypatch.setattr(launch, "_proven_kernel", functools.cache(launch._proven_kernel.__wrapped__))
        self.monkeypatch.setattr(notices, "_told", set())
        self.launched.clear()

    def _build(self, source, name, *_):
        self.built.add(source)

        def run(blocks, threads, *arguments):
            self.launched.append((source, name))
            self.kernels[name](*arguments)

        return run
