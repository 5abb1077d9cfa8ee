"""How an op is declared, and how a call chooses between its kernel and its reference."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from zimage.cuda.card import why_no_kernels
from zimage.cuda.compiler import Source
from zimage.errors import KernelError
from zimage.formats.tensor import QuantizedTensor
from zimage.ops.core.cases import Case
from zimage.ops.core.variants import Variant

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


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


class Cost(NamedTuple):
    """What bounds a call: the bytes that it must read and write, or its arithmetic."""

    bytes: int = 0
    flop: int = 0


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, QuantizedTensor):
        return list(value.tensors.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def each_once(*values: object) -> Cost:
    return Cost(sum(tensor.nbytes for tensor in set(tensors_in(values))))


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(values))


@dataclass(frozen=True, eq=False, repr=False)
class Op(Generic[Arguments, Result]):
    name: str
    summary: str
    reference: Callable[Arguments, Result]
    """The specification, and the path wherever the kernel does not run. It explains a bad argument."""
    launch: Callable[Arguments, Result]
    sources: dict[Variant, tuple[Source, ...]]
    """Every variant, with its kernels if it has any."""
    cases: tuple[Case, ...]
    plain: Callable[..., Any] | None = None
    """The same in torch's own ops, where it has them: the rival in benchmarks and, in float64, the truth."""
    oracle: Callable[..., Any] | None = None
    """For an op whose kernel gives the very bits of its reference: the same values from other people's code."""
    judged_by: Literal["rows", "values", "codes"] = "rows"
    """Whose error counts. "codes" is rows, where the last two results are eight-bit codes and their scales."""
    roundings: int = 1
    """How many times the reference may lose half a unit in the last place of its type."""
    cost: Callable[..., Cost] = each_once
    """Of the result, then the arguments."""
    writes: int | None = None
    """The argument that is changed in place and returned."""

    def __post_init__(self) -> None:
        OPS[self.name] = self

    @functools.cached_property
    def kernel_dtypes(self) -> set[torch.dtype]:
        return {variant.dtype for variant, sources in self.sources.items() if sources}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(self.__signature__.parameters)}): {self.summary}>"

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            from zimage.ops.core import registered

            return registered.call(self.name, args, kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not args:
            named = self.__signature__.bind(**kwargs)
            return self.run(*named.args, **named.kwargs)
        x: Any = args[0]
        now = _policy.get()
        reason = why_no_kernels(x.device) if now.kernels else "kernels are turned off"
        try:
            if reason:
                raise Refusal(reason)
            require(x.dtype in self.kernel_dtypes, f"there is no kernel for {x.dtype}")
            require(not needs_gradient(*args, *kwargs.values()), "a gradient is needed")
            result = self.launch(*args, **kwargs)
            if self.writes is not None:
                torch.autograd.graph.increment_version(tensors_in(result))
        except Refusal as refusal:
            reason = str(refusal)
        if reason:
            if now.demand:
                raise KernelError(f"the {self.name} kernel was demanded, but {reason}")
            result = self.reference(*args, **kwargs)
        if (calls := _trace.get()) is not None:
            calls[self.name, reason] += 1
        return result
