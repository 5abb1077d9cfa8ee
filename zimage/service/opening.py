"""Opens an engine in a process that is zimage's own."""

from typing import TYPE_CHECKING

from zimage.cuda.wake import wake_first_gpu
from zimage.importing import importing
from zimage.request.model import ModelSpec

if TYPE_CHECKING:
    from zimage.engine import Engine


def open_engine(spec: ModelSpec, random_weights: bool = False) -> "Engine":
    """The slow imports are made as quick as they can be, and torch's allocator is held to `max_vram`."""
    if spec.device in (None, "cuda", "cuda:0"):
        wake_first_gpu()
    with importing():
        from zimage.devices import take_charge
        from zimage.engine import Engine

    engine = Engine.with_random_weights(spec) if random_weights else Engine.open(spec)
    take_charge(engine.description.device, spec.max_vram)
    return engine
