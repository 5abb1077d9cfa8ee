"""Whether ops run their kernels, and a count of what they ran."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from zimage.cuda.compiler import Source


@dataclass(frozen=True)
class Policy:
    kernels: bool = True
    """When it is off, every op runs its reference."""
    demand: bool = False
    """When it is on, a kernel runs with no proof, and even where a library is faster. A refused call is an error."""
    hopper: bool = True
    """When it is off, a Hopper card takes the paths of other cards, which is how those are tested."""
    autotune: bool = True
    """When it is off, nothing is chosen by timing, so all cards of one model give the same bits."""
    proving: Source | None = None
    """The kernel that is being proven. A launcher that picks among kernels by the size of its call must take this."""
    multiprocessors: int | None = None
    """A proof sets this, and the launchers then plan for a card with no more multiprocessors."""
    auditor: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] | None = None
    """It gets each call's op and arguments, and makes the call itself. `zimage check` compares kernels that way."""


_policy: ContextVar[Policy] = ContextVar("policy", default=Policy())  # noqa: B039 (it is frozen)
current_trace: ContextVar[Counter[tuple[str, str | None]] | None] = ContextVar("trace", default=None)
current_policy = _policy.get


@contextlib.contextmanager
def policy(**changes: Any) -> Iterator[None]:
    """Changes fields of the `Policy` for the calls inside."""
    token = _policy.set(replace(_policy.get(), **changes))
    try:
        yield
    finally:
        _policy.reset(token)


@contextlib.contextmanager
def trace() -> Iterator[Counter[tuple[str, str | None]]]:
    """Counts the calls inside by (op, why it ran its reference), where None means that the kernel ran."""
    calls: Counter[tuple[str, str | None]] = Counter()
    token = current_trace.set(calls)
    try:
        yield calls
    finally:
        current_trace.reset(token)
