"""One model on one device. `generate.py` is the place to start reading.

The rest of zimage uses only the names below, which import-linter enforces.
"""

from zimage.engine.advice import faster_mode, why_gpu_unseen
from zimage.engine.description import Description
from zimage.engine.editing import StartNoise
from zimage.engine.engine import Engine
from zimage.engine.generated import Generated
from zimage.engine.observers import Observer, ProgressBar, Step, StepCounter, StepTimer
from zimage.engine.pixels import to_pil
from zimage.engine.sample import Overrides
from zimage.loading.arithmetic import why_unavailable
from zimage.loading.planning import Plan

__all__ = [
    "Description",
    "Engine",
    "Generated",
    "Observer",
    "Overrides",
    "Plan",
    "ProgressBar",
    "StartNoise",
    "Step",
    "StepCounter",
    "StepTimer",
    "faster_mode",
    "to_pil",
    "why_gpu_unseen",
    "why_unavailable",
]
