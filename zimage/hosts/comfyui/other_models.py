"""How ComfyUI's other models make room for ours.

For one of its own dynamic models, ComfyUI takes only card memory from the others. For any other kind, such as ours, it
unloads them whole. The text encoder would then lose its pinned main memory, and be read again for every prompt.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from zimage.loading.memory import has_room_for_cache


@contextlib.contextmanager
def keeping_pinned_weights(loaded_models: Iterable[Any], stock: Any) -> Iterator[None]:
    """Within the block, the dynamic models give up only card memory, unless main memory is short.

    `loaded_models` is ComfyUI's list. `stock` is the patcher that ours replaces, whose weights need not stay pinned.
    """
    has_room = has_room_for_cache(0)
    kept = [loaded for loaded in loaded_models if has_room and _is_worth_keeping(loaded.model, stock)]
    for loaded in kept:
        loaded.model_unload = functools.partial(_free_card_memory, loaded.model)
    try:
        yield
    finally:
        for loaded in kept:
            vars(loaded).pop("model_unload", None)


def _is_worth_keeping(patcher: Any, stock: Any) -> bool:
    """The list has weak references, so `patcher` is None once it has been dropped."""
    return patcher is not None and patcher.is_dynamic() and patcher.model is not stock.model


def _free_card_memory(patcher: Any, memory_to_free: float) -> bool:
    """Returns False, which tells ComfyUI that the model is still loaded."""
    patcher.partially_unload(patcher.offload_device, memory_to_free)
    return False
