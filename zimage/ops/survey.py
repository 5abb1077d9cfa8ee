"""Which ops run their kernels on a device, found by running each."""

import torch

from zimage.ops.cases import Draw
from zimage.ops.linear import activation_dtype
from zimage.ops.op import OPS, trace


def survey(device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Why each op ran its reference on its first case, which has the model's shape, or None if its kernel ran."""
    reasons = {}
    for name, op in OPS.items():
        with trace() as calls:
            op(*op.cases[0].arguments(Draw(device, activation_dtype(dtype))))
        reasons[name] = next(reason for called, reason in reversed(calls) if called == name)
    return reasons
