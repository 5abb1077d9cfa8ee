"""Watches every op of a picture: compares each kernel with its reference on the same inputs, and notes large values.

Both get the same inputs, so errors do not add up from block to block, and a fault shows in the block where it is.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zimage import ops
from zimage.errors import is_out_of_memory
from zimage.formats.tensor import QuantizedTensor
from zimage.loading.streaming import running_layer
from zimage.model.precision import FP16_SCALE
from zimage.ops.core import judging
from zimage.ops.core.op import Op
from zimage.ops.core.operands import tensors_in

VAE_OPS = ops.conv, ops.group_norm, ops.wide_attention
# A kernel may lose twice what its reference may, and the two may err in opposite directions.
TOLERANCE = 3
# Results are compared in runs of about this many values, which keeps the copies in FP32 small.
RUN_VALUES = 1 << 22


class Place(NamedTuple):
    network: str
    block: str = ""


class Difference(NamedTuple):
    op: str
    error: float
    """The relative error of the worst row."""
    allowed: float

    @property
    def share(self) -> float:
        """Returns the error as a share of what is allowed."""
        if self.allowed:
            return self.error / self.allowed
        return math.inf if self.error else 0


class Audit:
    def __init__(self) -> None:
        self.differences: dict[Place, Difference] = {}
        """Each block's worst difference."""
        self.fp16_peaks: dict[Place, float] = {}
        """Each block's largest value of those that are stored in FP16 when the model runs in that type."""
        self.not_compared = 0
        """The number of calls whose reference had too little memory, or overflowed."""

    def watching(self) -> AbstractContextManager[None]:
        """The kernels are on only inside each call. That keeps graphs off, whose replayed calls would not be seen."""
        return ops.policy(auditor=self._call, kernels=False)

    def _call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own_args = [_cloned(value) if index == op.writes else value for index, value in enumerate(args)]
        own_kwargs = {name: value for name, value in kwargs.items() if name != "out"}
        with ops.policy(auditor=None, kernels=True), ops.trace() as calls:
            result = op(*args, **kwargs)
        place = _place_of(op)
        if peak := _fp16_peak(op, args, result):
            self.fp16_peaks[place] = max(peak, self.fp16_peaks.get(place, 0))
        if any(reason is None for _, reason in calls):  # An op that runs its reference may still call other kernels.
            try:
                with ops.policy(auditor=None, kernels=False):
                    self._compare(place, op, tensors_in(result), tensors_in(op(*own_args, **own_kwargs)))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self.not_compared += 1
        return result

    def _compare(self, place: Place, op: Op[..., Any], results: list[Tensor], expected: list[Tensor]) -> None:
        # Real weights are harder than the ops' cases, so every type is allowed what BF16 is.
        allowed = TOLERANCE * judging.allowed_error(op, torch.bfloat16)
        if op.judged_by == "bits":
            self._note(place, Difference(op.name, float(not judging.have_same_bits(results, expected)), 0))
            return
        if op.judged_by == "codes":
            code_type = results[-2].dtype
            results, expected = ([*others, codes.float() * scales] for *others, codes, scales in (results, expected))
            allowed += TOLERANCE * judging.allowed_code_error(expected[-1], code_type)
        for result, truth in zip(results, expected, strict=True):
            error = _worst_row_error(result, truth)
            if error is None:
                self.not_compared += 1
            else:
                self._note(place, Difference(op.name, error, allowed))

    def _note(self, place: Place, difference: Difference) -> None:
        worst = self.differences.get(place, difference)
        self.differences[place] = max(worst, difference, key=lambda each: each.share)


def _cloned(value: Tensor | QuantizedTensor) -> Tensor | QuantizedTensor:
    return value.clone() if isinstance(value, Tensor) else replace(value, data=value.data.clone())


def _place_of(op: Op[..., Any]) -> Place:
    if layer := running_layer.get():
        return Place(layer.builder.part.kind.title, layer.name)
    return Place("VAE" if op in VAE_OPS else "between the blocks")


def _worst_row_error(result: Tensor, truth: Tensor) -> float | None:
    """Returns None if the reference itself is not finite.

    A row's error is divided by its length plus the mean length, since a row near 0 may come from large operands.
    """
    width = truth.shape[-1]
    runs = (x.reshape(-1, width).split(max(1, RUN_VALUES // width)) for x in (result, truth))
    norms = [((own.float() - true).norm(dim=1), true.float().norm(dim=1)) for own, true in zip(*runs, strict=True)]
    gaps, lengths = map(torch.cat, zip(*norms, strict=True))
    if not lengths.isfinite().all():
        return None
    least = torch.finfo(truth.dtype).tiny * width**0.5  # Below this, the type itself has fewer bits.
    return (gaps / (lengths + lengths.mean() + least)).nan_to_num(math.inf, math.inf).max().item()


def _fp16_peak(op: Op[..., Any], args: tuple[Any, ...], result: Any) -> float | None:
    """Returns the largest value that the call stores in FP16, or would if the model ran in it: see `Precision`."""

    def peak(x: Tensor, is_scaled: bool = False) -> float:
        largest = torch.linalg.vector_norm(x, math.inf).nan_to_num(math.inf, math.inf).item()
        return largest * FP16_SCALE if is_scaled and x.dtype != torch.float16 else largest

    if op is ops.qkv_gemm:
        q, k, v = args[4].split(result)
        return max(peak(q), peak(k), peak(v, is_scaled=True))
    if op is ops.swiglu_gemm:
        return peak(result, is_scaled=True)
    if op is ops.rms_affine and running_layer.get():
        return peak(result[1])
    return peak(result) if op in VAE_OPS else None
