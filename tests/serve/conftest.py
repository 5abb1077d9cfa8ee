import threading

import pytest

from zimage.model.dit import DiT


class Steps:
    """Holds each step of the model until the test lets it through."""

    def __init__(self):
        self.allowed, self.started = threading.Semaphore(0), 0

    def wait(self):
        self.started += 1
        assert self.allowed.acquire(timeout=60)

    def release(self, count=100_000):
        self.allowed.release(count)


@pytest.fixture
def steps(monkeypatch):
    steps, forward = Steps(), DiT.__call__
    monkeypatch.setattr(DiT, "__call__", lambda *arguments: steps.wait() or forward(*arguments))
    yield steps
    steps.release()
