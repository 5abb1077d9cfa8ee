"""Which ops have kernels on which cards, according to their declarations."""

from typing import Any

from zimage.cuda.compiler import AMD
from zimage.ops.core.op import Op

# Each column of the table, with its oldest architecture. The first has no kernels.
BACKENDS = {"CPU, MPS, MUSA": None, "SM75": 75, "SM80, SM86": 80, "SM89, SM100+": 89, "SM90": 90, "ROCm": AMD}


def support(op: Op[..., Any]) -> dict[str, tuple[str, ...]]:
    """Returns what each backend runs, for each variant."""
    return {
        str(variant): tuple(
            "kernel" if sm is not None and any(source.runs_on(sm) for source in sources) else "reference"
            for sm in BACKENDS.values()
        )
        for variant, sources in op.sources.items()
    }
