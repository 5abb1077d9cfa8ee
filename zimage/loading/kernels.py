"""Which kernels to compile while the weights are read."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from zimage import ops
from zimage.cuda.compiler import Source
from zimage.formats.tensor import CODE_TYPES
from zimage.model import EIGHT_BIT_OPS
from zimage.model.precision import Precision
from zimage.ops.core.launching import on_hopper
from zimage.ops.core.variants import Variant

# The files with these endings stand in for a Hopper kernel on other cards.
OLDER_CARDS = "sm75.cu", "sm80.cu"


def kernel_sources(
    model_ops: Iterable[Any],
    stored_modes: Collection[str],
    quant: str | None,
    precision: Precision,
    device: torch.device,
) -> Iterator[Source]:
    """Yields what the first picture would otherwise wait for, one kernel at a time."""
    modes = {quant} if quant else {"int8"}.intersection(stored_modes)
    variants = [Variant(precision.inner), *(Variant(precision.inner, mode) for mode in modes if mode in CODE_TYPES)]
    variants.append(Variant(torch.float32))
    wanted = [(op, variant) for op in (*model_ops, *EIGHT_BIT_OPS) for variant in variants]
    wanted += [(op, Variant(precision.stream)) for op in (ops.rms_affine, ops.add)]
    if precision.int8_attention:
        wanted.append((ops.attention_int8, Variant(precision.inner)))
    for op, variant in wanted:
        sources = op.sources.get(variant, ())
        has_hopper_kernel = on_hopper(device) and any(source.hopper_only for source in sources)
        yield from (source for source in sources if not (has_hopper_kernel and source.file.endswith(OLDER_CARDS)))
