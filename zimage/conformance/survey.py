"""Which ops run their kernels on a device, found by running each."""

from collections.abc import Iterable
from typing import Any

import torch

from zimage.ops.core.cases import OperandMaker
from zimage.ops.core.op import Op
from zimage.ops.core.policy import trace
from zimage.ops.core.variants import Variant


def survey(ops: Iterable[Op[..., Any]], device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Returns why each op ran its reference on its first case, or None if its kernel ran."""
    reasons = {}
    for op in ops:
        with trace() as calls:
            op(*op.cases[0].arguments(OperandMaker(device, Variant(dtype))))
        reasons[op.name] = next(reason for called, reason in reversed(calls) if called == op.name)
    return reasons
