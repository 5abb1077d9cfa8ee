"""How an op is declared, and how a call chooses between its kernel and its reference."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar

import torch

from zimage.cuda import verdicts
from zimage.cuda.card import is_amd, why_no_kernels
from zimage.cuda.compiler import Source
from zimage.errors import KernelBuildError, KernelError
from zimage.notices import tell_once
from zimage.ops.core import proof
from zimage.ops.core.cases import Case
from zimage.ops.core.operands import needs_gradient, tensors_in
from zimage.ops.core.policy import Policy, current_policy, current_trace
from zimage.ops.core.refusal import Refusal
from zimage.ops.core.registry import OPS
from zimage.ops.core.variants import Variant

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def require(condition: bool, otherwise: str) -> None:
    """Refuses the call unless the condition holds. The op then runs its reference, and reports `otherwise`."""
    if not condition:
        raise Refusal(otherwise)


class Cost(NamedTuple):
    """What limits a call's speed: the bytes that it must read and write, or its arithmetic."""

    bytes: int = 0
    flop: int = 0


def bytes_moved_once(*values: object) -> Cost:
    """Returns the cost of reading or writing each of these tensors once."""
    return Cost(sum(tensor.nbytes for tensor in set(tensors_in(values))))


@dataclass(frozen=True, eq=False, repr=False)
class Op(Generic[Arguments, Result]):
    name: str
    summary: str
    reference: Callable[Arguments, Result]
    """The specification, which also runs wherever the kernel does not. It raises the error for a bad argument."""
    launch: Callable[Arguments, Result]
    sources: dict[Variant, tuple[Source, ...]]
    """Every variant, with its kernels if it has any."""
    cases: tuple[Case, ...]
    in_torch: Callable[..., Any] | None = None
    """The same in torch's own ops. Benchmarks time it, and the checks run it in float64 for the true result."""
    judged_by: Literal["rows", "values", "codes", "bits"] = "rows"
    """How the checks measure an error.

    "rows" takes each row's relative error, and "values" each value's.
    "codes" is like "rows", for an op whose last two results are eight-bit codes and their scales.
    "bits" demands the reference's exact bits from the kernel. `conformance/oracles.py` checks that reference.
    """
    roundings: int = 1
    """How many times the reference may lose half a unit in the last place of its type."""
    approximation: float = 0
    """For an op that is inexact on purpose, the relative error allowed in a row, before the case's sensitivity."""
    cost: Callable[..., Cost] = bytes_moved_once
    """Returns the cost of a call, given its result and then its arguments."""
    writes: int | None = None
    """The index of an argument that is changed in place and returned."""

    def __post_init__(self) -> None:
        OPS[self.name] = self

    @functools.cached_property
    def kernel_dtypes(self) -> set[torch.dtype]:
        return {variant.dtype for variant, sources in self.sources.items() if sources}

    @functools.cached_property
    def portable(self) -> bool:
        """Whether its kernels also run on AMD cards."""
        return all(source.portable for sources in self.sources.values() for source in sources)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(self.__signature__.parameters)}): {self.summary}>"

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            from zimage.ops.core import registered

            return registered.call(self, args, kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not args:
            named = self.__signature__.bind(**kwargs)
            return self.run(*named.args, **named.kwargs)
        x: Any = args[0]
        policy = current_policy()
        if policy.auditor:
            return policy.auditor(self, args, kwargs)
        reason = why_no_kernels(x.device) if policy.kernels else "kernels are turned off"
        try:
            if reason:
                raise Refusal(reason)
            require(self.portable or not is_amd(x.device), "the kernel is for NVIDIA cards")
            require(x.dtype in self.kernel_dtypes, f"there is no kernel for {x.dtype}")
            require(not needs_gradient(*args, *kwargs.values()), "a gradient is needed")
            result = self._launch_if_proven(policy, x.device, args, kwargs)
            if self.writes is not None:
                torch.autograd.graph.increment_version(tensors_in(result))
        except Refusal as refusal:
            reason = str(refusal)
        except KernelBuildError as error:
            if policy.demand:
                raise
            reason = str(error).splitlines()[0]
            tell_once(
                f"A kernel cannot be used ({reason}), so {self.name} and similar ops run in PyTorch, which is slower. "
                "Upgrading torch and the GPU's driver usually fixes that; `zimage info` shows what runs.",
                "kernels",
            )
        if reason:
            if policy.demand:
                raise KernelError(f"the {self.name} kernel was demanded, but {reason}")
            result = self.reference(*args, **kwargs)
        if (calls := current_trace.get()) is not None:
            calls[self.name, reason] += 1
        return result

    def _launch_if_proven(self, policy: Policy, device: torch.device, args: Any, kwargs: Any) -> Result:
        """The launcher stops at a kernel that has not passed its proof. If that then passes, the launcher runs anew."""
        if policy.demand and not policy.proving:
            with verdicts.ignored():
                return self.launch(*args, **kwargs)
        while True:
            try:
                return self.launch(*args, **kwargs)
            except verdicts.NotPassed as stopped:
                entry = stopped.entry
            proof.require_pass(self, entry, device)
