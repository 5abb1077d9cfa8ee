"""Every way in which an op is declared to be tried."""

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
    """When it is off, a Hopper card runs the kernel that other cards have in place of its own."""

    def __str__(self) -> str:
        return f"{self.op.name} {self.variant}: {self.case.name}" + ("" if self.hopper else " (mma.sync)")

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.op.sources[self.variant]

    def arguments(self, device: torch.device, **options: int) -> tuple[Any, ...]:
        return self.case.arguments(OperandMaker(device, self.variant, **options))

    def why_unsupported(self, device: torch.device) -> str | None:
        """On a GPU it is the kernel that is tried, so there must be one."""
        if reason := why_no_kernels(device):
            return reason
        if not any(source.runs_on(card(device).sm) for source in self.sources):
            return f"there is no {self.variant} kernel for sm_{card(device).sm}"
        return None if self.hopper or card(device).sm == 90 else "this card runs it anyway"


def choose_ops(names: Sequence[str]) -> list[Op[..., Any]]:
    """Returns the named ops, or with no names all."""
    for name in names:
        if name not in OPS:
            raise InputError(f"there is no op {name!r}; try one of {', '.join(sorted(OPS))}")
    return [OPS[name] for name in dict.fromkeys(names or sorted(OPS))]


def trials(op: Op[..., Any], device: torch.device) -> Iterator[Trial]:
    for variant, sources in op.sources.items():
        two_kernels = device.type != "cpu" and len({source.hopper_only for source in sources}) == 2
        for case in op.cases:
            if case.only(variant):
                yield from (Trial(op, variant, case, hopper) for hopper in ((True, False) if two_kernels else (True,)))


def compile_ahead(ops: Iterable[Op[..., Any]], device: torch.device) -> None:
    with compiling_in_background(
        device, (source for op in ops for sources in op.sources.values() for source in sources)
    ):
        pass  # The block ends when all have compiled.
