"""A trial is one case of an op, in one of its variants."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from zimage.cuda.card import card, why_no_kernels
from zimage.cuda.compiler import Source
from zimage.cuda.launch import compiling_in_background
from zimage.errors import InputError
from zimage.ops import OPS
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.op import Op
from zimage.ops.core.variants import Variant


@dataclass(frozen=True)
class Trial:
    op: Op[..., Any]
    variant: Variant
    case: Case
    hopper: bool = True
    """When it is off, a Hopper card runs the other cards' kernel instead of its own."""

    def __str__(self) -> str:
        return f"{self.op.name} {self.variant}: {self.case.name}" + ("" if self.hopper else " (mma.sync)")

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.op.sources[self.variant]

    def arguments(self, device: torch.device, **options: int) -> tuple[Any, ...]:
        return self.case.arguments(OperandMaker(device, self.variant, **options))

    def why_unsupported(self, device: torch.device) -> str | None:
        """Returns why the trial has no kernel to check on this GPU, or None if it has one."""
        if reason := why_no_kernels(device):
            return reason
        if not any(source.runs_on(card(device).sm) for source in self.sources):
            return f"there is no {self.variant} kernel for {card(device).architecture}"
        if not self.hopper and card(device).sm != 90:
            return "off Hopper, the ordinary case already runs this kernel"
        return None


def choose_ops(names: Sequence[str]) -> list[Op[..., Any]]:
    """Returns the named ops, or all of them if there are no names."""
    for name in names:
        if name not in OPS:
            raise InputError(f"there is no op {name!r}; try one of {', '.join(sorted(OPS))}")
    return [OPS[name] for name in dict.fromkeys(names or sorted(OPS))]


def trials(op: Op[..., Any], device: torch.device) -> Iterator[Trial]:
    for variant, sources in op.sources.items():
        has_hopper_kernel = any(source.hopper_only for source in sources)
        has_other_kernel = any(not source.hopper_only for source in sources)
        for case in op.cases:
            if case.only(variant):
                yield Trial(op, variant, case)
                if device.type != "cpu" and has_hopper_kernel and has_other_kernel:
                    yield Trial(op, variant, case, hopper=False)


def compile_ahead(ops: Iterable[Op[..., Any]], device: torch.device) -> None:
    with compiling_in_background(
        device, (source for op in ops for sources in op.sources.values() for source in sources)
    ):
        pass  # The block ends when all have compiled.
