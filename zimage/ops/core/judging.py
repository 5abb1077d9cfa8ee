"""Measures how far an op's results are from the true ones, and says how far its declaration lets them be."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zimage.formats.tensor import QuantizedTensor
from zimage.ops.core.operands import tensors_in

if TYPE_CHECKING:
    from zimage.ops.core.op import Op

# What FP32 arithmetic may lose before the result is rounded: in the mean, and in the worst row or value.
FP32_MEAN, FP32_WORST = 2e-6, 2e-5
# A value's error is divided by its size plus this, since a result near 0 may come from large operands.
SMALL_VALUE = 0.1


class Failure(Exception):
    """An op did something wrong. The message says what."""


def demand(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def true_results(op: "Op[..., Any]", arguments: tuple[Any, ...]) -> list[Tensor]:
    """Returns the op's results in float64, from torch's own ops."""
    assert op.in_torch
    return tensors_in(op.in_torch(*map(_in_float64, arguments)))


def _in_float64(value: Any) -> Any:
    if isinstance(value, QuantizedTensor):
        return value.data.double() * value.tensors["scale"]
    return value.double() if isinstance(value, Tensor) else value


def allowed_error(op: "Op[..., Any]", dtype: torch.dtype, sensitivity: float = 1) -> float:
    """Returns the relative error that the reference may have in a result of this type."""
    rounding = op.roundings * torch.finfo(dtype).eps / 2
    return rounding + sensitivity * (FP32_WORST + op.approximation)


def allowed_code_error(truth: Tensor, dtype: torch.dtype) -> float:
    """The reference may be off by half a step. INT8's step is a row's peak over 127, and E4M3's is 2^-3 of a value."""
    if dtype != torch.int8:
        return 2**-4
    steps = truth.abs().amax(-1) / 127 * truth.shape[-1] ** 0.5 / (truth.norm(dim=-1) + 1e-30)
    return steps.max().item() / 2


def relative_errors(got: Tensor, truth: Tensor, judged_by: str) -> Tensor:
    """Returns the relative error of each value or row. A NaN or an infinity counts as exact if both have it."""
    rounded = truth.to(got.dtype)
    gaps = got.double() - truth
    if not math.isfinite(rounded.sum(dtype=torch.float64)):
        alike = ~rounded.isfinite() & ((got == rounded) | (got.isnan() & rounded.isnan()))
        gaps, truth = gaps.masked_fill(alike, 0), truth.masked_fill(alike, 0)
    if judged_by == "values":
        errors = gaps.abs() / (truth.abs() + SMALL_VALUE)
    else:
        lengths = truth.norm(dim=-1)
        errors = gaps.norm(dim=-1) / (lengths + 1e-3 * lengths.mean() + 1e-30)
    return errors.nan_to_num(math.inf)


def bound(errors: Tensor, most: float | Tensor, who: str) -> None:
    if errors.max() > most:
        place = ""
        if errors.ndim:
            place = f" at {[int(index) for index in torch.unravel_index(errors.argmax(), errors.shape)]}"
        raise Failure(f"the {who} is off by {errors.max():.3g}{place}; {most:.3g} is allowed")


def _fail_on_difference(a: Tensor, b: Tensor, differ: Tensor, what: str) -> None:
    if differ.any():
        at = int(differ.flatten().view(torch.uint8).argmax())
        raise Failure(f"{what}: value {at} is {a.flatten()[at].item()}, not {b.flatten()[at].item()}")


def _bits(x: Tensor) -> Tensor:
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.itemsize])


def have_same_bits(got: list[Tensor], expected: list[Tensor]) -> bool:
    return all(torch.equal(_bits(a), _bits(b)) for a, b in zip(got, expected, strict=True))


def compare_bits(got: list[Tensor], expected: list[Tensor], what: str) -> None:
    if have_same_bits(got, expected):
        return
    for a, b in zip(got, expected, strict=True):
        differ = _bits(a) != _bits(b)
        if a.itemsize > 1:  # NaNs need not have the same bits.
            differ &= ~(a.isnan() & b.isnan())
        _fail_on_difference(a, b, differ, what)


def compare_values(got: list[Tensor], expected: list[Tensor]) -> None:
    for a, b in zip(got, expected, strict=True):
        a = (a.view(torch.uint8) if a.dtype == torch.float8_e4m3fn else a).flatten()
        b = b.flatten()
        demand(a.shape == b.shape, f"there are {len(a)} values, not {len(b)}")
        _fail_on_difference(a, b, (a != b) & ~(a.isnan() & b.isnan()), "the result differs from the oracle's")
