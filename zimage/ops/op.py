"""How an op is declared, and how a call chooses between its kernel and its reference."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from zimage.cuda.card import card, why_no_kernels
from zimage.cuda.compiler import Source
from zimage.errors import KernelError
from zimage.ops.cases import Case

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPS: dict[str, "Op[..., Any]"] = {}


@dataclass(frozen=True)
class Policy:
    kernels: bool = True
    """Off, every op runs its reference."""
    demand: bool = False
    """On, a kernel runs even where a library is faster, and a call that it cannot take is an error."""
    hopper: bool = True
    """Off, a Hopper card takes the paths of other cards, which is how those are tested."""


_policy: ContextVar[Policy] = ContextVar("policy", default=Policy())  # noqa: B039 (it is frozen)
_trace: ContextVar[Counter[tuple[str, str | None]] | None] = ContextVar("trace", default=None)
current_policy = _policy.get


@contextlib.contextmanager
def policy(**changes: bool) -> Iterator[None]:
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
    token = _trace.set(calls)
    try:
        yield calls
    finally:
        _trace.reset(token)


class Refusal(Exception):
    """Raised by a launcher, before it writes anything, for a call that its kernel does not take."""


@dataclass(frozen=True)
class Op(Generic[Arguments, Result]):
    name: str
    reference: Callable[Arguments, Result]
    """The specification, and the path wherever the kernel does not run."""
    launch: Callable[Arguments, Result]
    sources: tuple[Source, ...]
    cases: tuple[Case, ...]
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        x, now = args[0], _policy.get()
        assert isinstance(x, Tensor)
        reason = why_no_kernels(x.device) if now.kernels else "kernels are turned off"
        try:
            if reason:
                raise Refusal(reason)
            require(x.dtype in self.dtypes, f"there is no kernel for {x.dtype}")
            require(x.numel() > 0, "the input is empty")
            result = self.launch(*args, **kwargs)
        except Refusal as refusal:
            reason = str(refusal)
            if now.demand:
                raise KernelError(f"the {self.name} kernel was demanded, but {reason}") from None
            result = self.reference(*args, **kwargs)
        if (calls := _trace.get()) is not None:
            calls[self.name, reason] += 1
        return result


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


def require_rows(like: Tensor, *tensors: Tensor | None, dtype: torch.dtype | None = None, dense: bool = False) -> None:
    """The tensors are on the device of `like`, of its type or `dtype`, and made of aligned fragments of 8 values."""
    for tensor in tensors:
        if tensor is not None:
            require(
                tensor.dtype == (dtype or like.dtype) and tensor.device == like.device, "the operands' types differ"
            )
            *outer, inner = tensor.stride()
            aligned = inner == 1 and tensor.data_ptr() % 16 == 0 and not any(n % 8 for n in (*outer, tensor.shape[-1]))
            require(aligned, "rows are not aligned multiples of 8 values")
            require(not dense or tensor.is_contiguous(), "an operand is not contiguous")


def on_hopper(device: torch.device) -> bool:
    return card(device).sm == 90 and _policy.get().hopper


def row_sources(file: str) -> dict[torch.dtype, Source]:
    """The variants of a kernel that is generic in its element type. FP16 needs none: its activations are FP32."""
    return {torch.bfloat16: Source(file, (("ELEMENT", "bf16"),)), torch.float32: Source(file, (("ELEMENT", "float"),))}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
