"""Checks one trial.

A reference is compared with float64 or, if it converts between formats, with an outside oracle on a CPU. On a GPU, the
kernel is also compared with its reference.
"""

import enum
import re
from typing import NamedTuple

import torch
from torch import Tensor

from zimage import ops
from zimage.conformance.oracles import ORACLES, OracleMissing
from zimage.conformance.trials import Trial
from zimage.cuda.card import card
from zimage.errors import InputError, KernelError, is_out_of_memory
from zimage.ops.core.guards import Guards
from zimage.ops.core.judging import (
    FP32_MEAN,
    FP32_WORST,
    Failure,
    allowed_code_error,
    allowed_error,
    bound,
    compare_bits,
    compare_values,
    demand,
    relative_errors,
    true_results,
)
from zimage.ops.core.operands import storage_bytes, tensors_in


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    NOT_RUN = "not run"


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


def check(trial: Trial, device: torch.device) -> Verdict:
    on_cpu = device.type == "cpu"
    if on_cpu and (trial.case.large or trial.case.huge):
        return Verdict(Outcome.NOT_RUN, "large cases need a GPU")
    if not on_cpu and (reason := trial.why_unsupported(device)):
        return Verdict(Outcome.UNSUPPORTED, reason)
    try:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            _check(trial, device)
    except OracleMissing as error:
        return Verdict(Outcome.NOT_RUN, str(error))
    except Exception as error:
        if is_out_of_memory(error):
            return Verdict(Outcome.NOT_RUN, "the card has too little memory")
        if not isinstance(error, Failure | InputError | KernelError):
            raise
        return Verdict(Outcome.FAILED, str(error))
    return Verdict(Outcome.PASSED)


def _check(trial: Trial, device: torch.device) -> None:
    op = trial.op
    on_cpu = device.type == "cpu"
    ours = _run_guarded(trial, device, 0xFF)
    if trial.case.raises:
        return
    reference = ours
    if not on_cpu:
        compare_bits(_run_guarded(trial, device, 0x5A), ours, "a value is never written, or changes between runs")
        arguments = trial.arguments(device)
        with ops.policy(kernels=False):
            reference = tensors_in(op(*arguments))
        del arguments
        demand([(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in reference], "the shapes differ")
    if op.judged_by == "bits" or trial.case.huge:
        compare_bits(ours, reference, "the kernel differs from the reference")
        if op.judged_by == "bits" and on_cpu:
            compare_values(reference, tensors_in(ORACLES[op.name](*trial.arguments(device))))
        return
    truths = true_results(op, trial.arguments(device))
    if op.judged_by == "codes":
        _check_codes(ours[-2:], reference[-2:], truths[-1])
        ours, reference, truths = ours[:-2], reference[:-2], truths[:-1]
    for own, theirs, truth in zip(ours, reference, truths, strict=True):
        demand(own.shape == truth.shape, f"the result is {list(own.shape)}, not {list(truth.shape)}")
        if not own.is_floating_point():
            compare_values([own, theirs], [truth, truth])
        elif own.numel():
            _check_floats(trial, device, own, theirs, truth)


def _check_floats(trial: Trial, device: torch.device, ours: Tensor, reference: Tensor, truth: Tensor) -> None:
    op = trial.op
    reference_errors = relative_errors(reference, truth, op.judged_by)
    bound(reference_errors, allowed_error(op, ours.dtype, trial.case.sensitivity), "reference")
    if device.type == "cpu":
        return
    if trial.variant.other == "fp8" and ours.dtype == torch.float16 and _on_wgmma(trial, device):
        # Hopper keeps only 14 bits of a sum of FP8 products, which leaves a result as exact as one in BF16.
        reference_errors = relative_errors(reference.bfloat16(), truth, op.judged_by)
    errors = relative_errors(ours, truth, op.judged_by)
    # A kernel may lose twice what PyTorch does in this type. The worst error counts too, so that no bad spot hides.
    bound(errors, 2 * reference_errors.max() + FP32_WORST, "kernel")
    # An op that is inexact on purpose must round as its reference does, so its mean error is nearly the same.
    factor = 1.05 if op.approximation else 2
    bound(errors.mean(), factor * reference_errors.mean() + FP32_MEAN, "kernel, in the mean,")


def _on_wgmma(trial: Trial, device: torch.device) -> bool:
    sm = card(device).sm
    return trial.hopper and any(source.hopper_only and source.runs_on(sm) for source in trial.sources)


def _check_codes(ours: list[Tensor], reference: list[Tensor], truth: Tensor) -> None:
    """A tie can round either way, so this compares the values that the codes stand for, and not the codes."""
    errors, allowed = (relative_errors(codes.double() * scales, truth, "rows") for codes, scales in (ours, reference))
    bound(allowed, allowed_code_error(truth, ours[0].dtype), "reference")
    bound(errors, 1.2 * allowed.max(), "kernel")
    bound(errors.mean(), 1.1 * allowed.mean(), "kernel, in the mean,")


def _run_guarded(trial: Trial, device: torch.device, byte: int) -> list[Tensor]:
    """Calls the op, checks that it wrote only its results, and returns them. On a GPU the kernel is demanded."""
    op, expected = trial.op, trial.case.raises
    arguments = trial.arguments(device)
    results = []
    try:
        with Guards(byte) as guards, ops.policy(demand=device.type != "cpu", hopper=trial.hopper):
            results = tensors_in(op(*arguments))
        demand(not expected, f"there was no error about {expected!r}")
    except InputError as error:
        demand(expected and re.search(expected, str(error)), f"the error was {str(error)!r}")
    demand(guards.intact(), "a guard beside an output was overwritten")
    pristine = trial.arguments(device)
    if op.writes is not None and not expected:
        results = [tensor.clone() for tensor in results]
        for written, before in zip(tensors_in(arguments[op.writes]), tensors_in(pristine[op.writes]), strict=True):
            written.copy_(before)
    for after, before in zip(tensors_in(arguments), tensors_in(pristine), strict=True):
        demand(torch.equal(storage_bytes(after), storage_bytes(before)), "an input, or a gap in a view, was changed")
    return results
