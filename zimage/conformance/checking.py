"""Checks one trial.

A reference is compared with float64 or, if it converts between formats, with an outside oracle on a CPU. On a GPU, the
kernel is also compared with its reference.
"""

import enum
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zimage import ops
from zimage.conformance.guards import Guards, storage_bytes
from zimage.conformance.oracles import ORACLES, OracleMissing
from zimage.conformance.trials import Trial
from zimage.cuda.card import card
from zimage.errors import InputError, KernelError
from zimage.formats.tensor import QuantizedTensor
from zimage.ops.core.operands import tensors_in

# What FP32 arithmetic may lose before the result is rounded: in the mean, and in the worst row or value.
FP32_MEAN, FP32_WORST = 2e-6, 2e-5
# A value's error is divided by its size plus this, since a result near 0 may come from large operands.
SMALL_VALUE = 0.1


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    NOT_RUN = "not run"


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


class _Failure(Exception):
    pass


def _demand(condition: object, otherwise: str) -> None:
    if not condition:
        raise _Failure(otherwise)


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
    except torch.OutOfMemoryError:
        return Verdict(Outcome.NOT_RUN, "the card has too little memory")
    except (_Failure, InputError, KernelError) as error:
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
        _compare_bits(_run_guarded(trial, device, 0x5A), ours, "a value is never written, or changes between runs")
        arguments = trial.arguments(device)
        with ops.policy(kernels=False):
            reference = tensors_in(op(*arguments))
        del arguments
        _demand([(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in reference], "the shapes differ")
    if op.judged_by == "bits" or trial.case.huge:
        _compare_bits(ours, reference, "the kernel differs from the reference")
        if op.judged_by == "bits" and on_cpu:
            _compare_values(reference, tensors_in(ORACLES[op.name](*trial.arguments(device))))
        return
    assert op.in_torch
    truths = tensors_in(op.in_torch(*map(_in_float64, trial.arguments(device))))
    if op.judged_by == "codes":
        _check_codes(ours[-2:], reference[-2:], truths[-1])
        ours, reference, truths = ours[:-2], reference[:-2], truths[:-1]
    for own, theirs, truth in zip(ours, reference, truths, strict=True):
        _demand(own.shape == truth.shape, f"the result is {list(own.shape)}, not {list(truth.shape)}")
        if not own.is_floating_point():
            _compare_values([own, theirs], [truth, truth])
        elif own.numel():
            _check_floats(trial, device, own, theirs, truth)


def _check_floats(trial: Trial, device: torch.device, ours: Tensor, reference: Tensor, truth: Tensor) -> None:
    op = trial.op
    reference_errors = _errors(reference, truth, op.judged_by)
    rounding = op.roundings * torch.finfo(ours.dtype).eps / 2
    _bound(reference_errors, rounding + trial.case.sensitivity * (FP32_WORST + op.approximation), "reference")
    if device.type == "cpu":
        return
    if trial.variant.other == "fp8" and ours.dtype == torch.float16 and _on_wgmma(trial, device):
        # Hopper keeps only 14 bits of a sum of FP8 products, which leaves a result as exact as one in BF16.
        reference_errors = _errors(reference.bfloat16(), truth, op.judged_by)
    errors = _errors(ours, truth, op.judged_by)
    # A kernel may lose twice what PyTorch does in this type. The worst error counts too, so that no bad spot hides.
    _bound(errors, 2 * reference_errors.max() + FP32_WORST, "kernel")
    # An op that is inexact on purpose must round as its reference does, so its mean error is nearly the same.
    factor = 1.05 if op.approximation else 2
    _bound(errors.mean(), factor * reference_errors.mean() + FP32_MEAN, "kernel, in the mean,")


def _on_wgmma(trial: Trial, device: torch.device) -> bool:
    sm = card(device).sm
    return trial.hopper and any(source.hopper_only and source.runs_on(sm) for source in trial.sources)


def _check_codes(ours: list[Tensor], reference: list[Tensor], truth: Tensor) -> None:
    """A tie can round either way, so this compares the values that the codes stand for, and not the codes."""
    errors, allowed = (_errors(codes.double() * scales, truth, "rows") for codes, scales in (ours, reference))
    # The reference may be off by half a step. INT8's step is the row's peak over 127, and E4M3's is 2^-3 of a value.
    steps = truth.abs().amax(-1) / 127 * truth.shape[-1] ** 0.5 / (truth.norm(dim=-1) + 1e-30)
    _bound(allowed, steps.max() / 2 if ours[0].dtype == torch.int8 else 2**-4, "reference")
    _bound(errors, 1.2 * allowed.max(), "kernel")
    _bound(errors.mean(), 1.1 * allowed.mean(), "kernel, in the mean,")


def _run_guarded(trial: Trial, device: torch.device, byte: int) -> list[Tensor]:
    """Calls the op, checks that it wrote only its results, and returns them. On a GPU the kernel is demanded."""
    op, expected = trial.op, trial.case.raises
    arguments = trial.arguments(device)
    results = []
    try:
        with Guards(byte) as guards, ops.policy(demand=device.type != "cpu", hopper=trial.hopper):
            results = tensors_in(op(*arguments))
        _demand(not expected, f"there was no error about {expected!r}")
    except InputError as error:
        _demand(expected and re.search(expected, str(error)), f"the error was {str(error)!r}")
    _demand(guards.intact(), "a guard beside an output was overwritten")
    pristine = trial.arguments(device)
    if op.writes is not None and not expected:
        results = [tensor.clone() for tensor in results]
        for written, before in zip(tensors_in(arguments[op.writes]), tensors_in(pristine[op.writes]), strict=True):
            written.copy_(before)
    for after, before in zip(tensors_in(arguments), tensors_in(pristine), strict=True):
        _demand(torch.equal(storage_bytes(after), storage_bytes(before)), "an input, or a gap in a view, was changed")
    return results


def _in_float64(value: Any) -> Any:
    if isinstance(value, QuantizedTensor):
        return value.data.double() * value.tensors["scale"]
    return value.double() if isinstance(value, Tensor) else value


def _errors(got: Tensor, truth: Tensor, judged_by: str) -> Tensor:
    """Returns the relative error of each value or row. A NaN or an infinity counts as exact if both have it."""
    rounded = truth.to(got.dtype)
    alike = ~rounded.isfinite() & ((got == rounded) | (got.isnan() & rounded.isnan()))
    gaps = (got.double() - truth).masked_fill_(alike, 0)
    truth = truth.masked_fill(alike, 0)
    if judged_by == "values":
        errors = gaps.abs() / (truth.abs() + SMALL_VALUE)
    else:
        lengths = truth.norm(dim=-1)
        errors = gaps.norm(dim=-1) / (lengths + 1e-3 * lengths.mean() + 1e-30)
    return errors.nan_to_num(math.inf)


def _bound(errors: Tensor, most: float | Tensor, who: str) -> None:
    if errors.max() > most:
        place = ""
        if errors.ndim:
            place = f" at {[int(index) for index in torch.unravel_index(errors.argmax(), errors.shape)]}"
        raise _Failure(f"the {who} is off by {errors.max():.3g}{place}; {most:.3g} is allowed")


def _fail_on_difference(a: Tensor, b: Tensor, differ: Tensor, what: str) -> None:
    if differ.any():
        at = int(differ.flatten().view(torch.uint8).argmax())
        raise _Failure(f"{what}: value {at} is {a.flatten()[at].item()}, not {b.flatten()[at].item()}")


def _compare_bits(got: list[Tensor], expected: list[Tensor], what: str) -> None:
    for a, b in zip(got, expected, strict=True):
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[a.itemsize]
        differ = a.view(bits) != b.view(bits)
        if a.itemsize > 1:  # NaNs need not have the same bits.
            differ &= ~(a.isnan() & b.isnan())
        _fail_on_difference(a, b, differ, what)


def _compare_values(got: list[Tensor], expected: list[Tensor]) -> None:
    for a, b in zip(got, expected, strict=True):
        a = (a.view(torch.uint8) if a.dtype == torch.float8_e4m3fn else a).flatten()
        b = b.flatten()
        _demand(a.shape == b.shape, f"there are {len(a)} values, not {len(b)}")
        _fail_on_difference(a, b, (a != b) & ~(a.isnan() & b.isnan()), "the result differs from the oracle's")
