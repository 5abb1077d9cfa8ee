"""Before a kernel first runs on a card, it proves itself there on its op's small cases.

The inputs and the true results are made on the CPU. So a proof loads none of torch's GPU libraries, which is slow, and
it does not trust the card that it tests.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zimage.cuda import verdicts
from zimage.cuda.compiler import Source
from zimage.cuda.verdicts import Entry
from zimage.errors import InputError, KernelBuildError, KernelError, is_out_of_memory
from zimage.notices import tell_once
from zimage.ops.core import judging
from zimage.ops.core.cases import Case, OperandMaker, TooLarge
from zimage.ops.core.guards import Guards
from zimage.ops.core.judging import Failure
from zimage.ops.core.operands import copied_to, tensors_in
from zimage.ops.core.policy import Policy, current_policy, policy, trace
from zimage.ops.core.refusal import Refusal
from zimage.ops.core.registry import OPS
from zimage.ops.core.variants import Variant

if TYPE_CHECKING:
    from zimage.ops.core.op import Op

CPU = torch.device("cpu")
# A case with more values than this in its inputs, or in its results, would take the CPU too long.
MAX_VALUES = 750_000
# Each case is planned for all multiprocessors, and for these few. Then blocks take several tiles and share some, as
# they do in a real picture.
PLANS = None, 8, 4
# A race shows only in some runs, so the two largest cases are repeated, on each plan. They take turns, since memory
# that is read too early would otherwise still hold the right values from the run before.
ROUNDS = 4
NO_CASE = "no small case of the op reaches this kernel, so it cannot be proven"
_lock = threading.RLock()


def require_pass(op: "Op[..., Any]", entry: Entry, device: torch.device) -> None:
    """Proves the kernel if it has no verdict yet. Refuses the op's call unless the kernel has passed."""
    with _lock:
        if verdicts.verdict(entry) is None:
            if _is_capturing(device):
                raise Refusal("the kernel has not been proven, and cannot be during a graph's capture")
            _prove(op, entry, device)
    reason = verdicts.verdict(entry)
    if reason != verdicts.PASSED:
        tell_once(
            f"The {op.name} kernel did not pass its test on {entry.card.name} ({reason}), so PyTorch runs in its "
            "place, which is slower. Please report that, with the output of `zimage check`.",
            f"proof of {op.name}",
        )
        raise Refusal(f"the kernel did not pass its proof ({reason})")


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _wait_for(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def _prove(caller: "Op[..., Any]", entry: Entry, device: torch.device) -> None:
    """Records a verdict, unless memory runs out or the user interrupts."""
    _wait_for(device)  # An error in earlier work must not count against this kernel.
    try:
        with _apart_from_the_caller(device):
            for op, variant in _variants_with(entry.source, caller):
                passed = _run_cases(op, variant, entry.source, device)
                for each in passed:
                    verdicts.record_pass(each)
                if entry in passed:
                    return
        verdicts.record_no_proof(entry, NO_CASE)
    except Failure as failure:
        verdicts.record_failure(entry, str(failure))
    except KernelBuildError as error:  # Its cases need another kernel, which does not build.
        verdicts.record_no_proof(entry, str(error).splitlines()[0])
    except (KernelError, torch.AcceleratorError) as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).splitlines()[0]
        verdicts.record_failure(entry, reason)
        _require_working(device, caller, reason)


def _require_working(device: torch.device, op: "Op[..., Any]", reason: str) -> None:
    """After a fault such as a bad address, the driver refuses all of this process's work."""
    try:
        _wait_for(device)
    except torch.AcceleratorError:
        raise KernelError(
            f"the {op.name} kernel crashed in its test on this card ({reason}); start the program again, and PyTorch "
            "will run in its place"
        ) from None


@contextlib.contextmanager
def _apart_from_the_caller(device: torch.device) -> Iterator[None]:
    """The caller's modes and policy do not reach a proof, and its trace does not count the proof's calls."""
    plain = asdict(Policy(hopper=current_policy().hopper))
    no_autocast = functools.partial(torch.autocast, enabled=False)
    with torch.no_grad(), no_autocast("cpu"), no_autocast(device.type), policy(**plain), trace():
        yield


def _variants_with(source: Source, caller: "Op[..., Any]") -> Iterator[tuple["Op[..., Any]", Variant]]:
    """Yields the variants that declare the source, the caller's first. If none does, it yields all of the caller's."""
    ops = dict.fromkeys([caller, *OPS.values()])
    declaring = [(op, variant) for op in ops for variant, sources in op.sources.items() if source in sources]
    yield from declaring or ((caller, variant) for variant, sources in caller.sources.items() if sources)


class _OtherKernel(Exception):
    """The case is for a kernel other than the one that is being proven."""


def _run_cases(op: "Op[..., Any]", variant: Variant, source: Source, device: torch.device) -> set[Entry]:
    """Returns the entry points of the source that the variant's small cases reach. Raises if any is wrong."""
    checked = []
    for case in op.cases:
        if case.only(variant) and not (case.large or case.huge or case.raises):
            with contextlib.suppress(TooLarge, Refusal, _OtherKernel):
                attempt = _Attempt(op, variant, case, source, device)
                attempt.check()
                checked.append(attempt)
    largest = sorted(checked, key=lambda attempt: attempt.values)[-2:]
    for _, multiprocessors, attempt in itertools.product(range(ROUNDS), PLANS, largest):
        attempt.repeat(multiprocessors)
    return {entry for attempt in checked for entry in attempt.entries}


class _Attempt:
    """One case, for one source."""

    def __init__(self, op: "Op[..., Any]", variant: Variant, case: Case, source: Source, device: torch.device) -> None:
        self.op, self.variant, self.case, self.source, self.device = op, variant, case, source, device
        self.arguments = case.arguments(OperandMaker(CPU, variant, max_values=MAX_VALUES))
        self.on_device = copied_to(self.arguments, device)
        self.results: dict[int | None, list[Tensor]] = {}
        """The results of each plan's first run."""
        self.values = 0
        self.entries: set[Entry] = set()
        """The source's entry points that the case has launched."""

    def check(self) -> None:
        with self._naming_the_case():
            self.results = {multiprocessors: self._run(multiprocessors) for multiprocessors in PLANS}
            first, *others = self.results.values()
            self._judge(first)
            for other in others:
                if not judging.have_same_bits(other, first):  # Another plan may sum in another order.
                    self._judge(other)

    def repeat(self, multiprocessors: int | None) -> None:
        with self._naming_the_case():
            judging.compare_bits(self._run(multiprocessors), self.results[multiprocessors], "two runs differ")

    @contextlib.contextmanager
    def _naming_the_case(self) -> Iterator[None]:
        try:
            yield
        except (Failure, InputError) as error:  # A kernel that checks its input may wrongly refuse it.
            raise Failure(f'{self.variant}, "{self.case.name}": {error}') from None

    def _run(self, multiprocessors: int | None) -> list[Tensor]:
        def watch(entry: Entry) -> None:
            if entry.source == self.source:
                self.entries.add(entry)
            elif not self.entries and verdicts.verdict(entry) != verdicts.PASSED:
                raise _OtherKernel  # This spares the time to compile it.

        arguments = self.on_device if self.op.writes is None else copied_to(self.arguments, self.device)
        planned = policy(demand=True, proving=self.source, multiprocessors=multiprocessors)
        with planned, verdicts.ignored(watch), Guards(0xFF) as guards:
            results = tensors_in(self.op.launch(*arguments))
        if not self.entries:
            raise _OtherKernel
        self.values = sum(result.numel() for result in results)
        if self.values > MAX_VALUES:
            raise TooLarge
        judging.demand(guards.intact(), "it wrote outside its result")
        return list(copied_to(tuple(results), CPU))

    @functools.cached_property
    def _truths(self) -> list[Tensor]:
        if self.op.judged_by == "bits":
            return tensors_in(self.op.reference(*copied_to(self.arguments, CPU)))
        return judging.true_results(self.op, self.arguments)

    def _judge(self, results: list[Tensor]) -> None:
        """A kernel may lose twice what its reference may. So any kernel that passes `zimage ops test` passes here."""
        op, truths = self.op, self._truths
        if op.judged_by == "bits":
            judging.compare_bits(results, truths, "the result differs from the reference's")
            return
        if op.judged_by == "codes":
            *results, codes, scales = results
            *truths, truth = truths
            errors = judging.relative_errors(codes.double() * scales, truth, "rows")
            judging.bound(errors, 2 * judging.allowed_code_error(truth, codes.dtype), "result")
        for result, truth in zip(results, truths, strict=True):
            if not result.is_floating_point():
                judging.compare_values([result], [truth])
            elif result.numel():
                # Tensor cores keep only about 14 bits of a sum of FP8 products, which is as exact as a BF16 result.
                exactness = torch.bfloat16 if self.variant.other == "fp8" else result.dtype
                most = 2 * judging.allowed_error(op, exactness, self.case.sensitivity) + judging.FP32_WORST
                judging.bound(judging.relative_errors(result, truth, op.judged_by), most, "result")
