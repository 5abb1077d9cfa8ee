"""The node. Its output is the stock model with one wrapper added, so every other node works on it as before.

When a sampler starts, the wrapper sees all the LoRAs and patches, from either side of the node. If it can honour them
all, it gives the sampler our weights in the place of the stock ones. Otherwise the stock model runs.
"""

import functools
import logging
from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_management as memory
from comfy.patcher_extension import WrappersMP

from zimage.errors import CheckpointError
from zimage.hosts.comfyui import patches
from zimage.hosts.comfyui.other_models import keeping_pinned_weights
from zimage.hosts.comfyui.patcher import Patcher
from zimage.hosts.guest import Unsupported
from zimage.request.model import ModelSpec

KEY = "zimage"
# Ours lasts as long as the stock model does, so a change of LoRA or of a later node does not load it again.
_patchers = WeakKeyDictionary[Any, Patcher]()


class Accelerate:
    DESCRIPTION = (
        "Runs Z-Image's transformer on zimage's fused kernels. Put it anywhere between the loader and the sampler."
    )
    CATEGORY = "model/patch"
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "accelerate"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        quant = "int8 is the fastest on RTX cards, and halves the memory. none keeps the weights as they are."
        attention = "int8 is faster, above all for large pictures, but less exact."
        return {
            "required": {
                "model": ("MODEL",),
                "quant": (["none", "int8", "fp8"], {"tooltip": quant}),
                "attention": (["exact", "int8"], {"tooltip": attention}),
            }
        }

    def accelerate(self, model: Any, quant: str, attention: str) -> tuple[Any]:
        try:
            patches.require_z_image(getattr(model.model, "diffusion_model", None))
        except Unsupported as error:
            _tell(error)
            return (model,)
        model = model.clone()
        model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
        spec = ModelSpec(quant=quant, attention=attention)
        model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, functools.partial(_sample, spec))
        return (model,)


def _sample(spec: ModelSpec, executor: Any, *arguments: Any, **keywords: Any) -> Any:
    guider = executor.class_obj
    stock = guider.model_patcher
    try:
        patches.require_plain_patcher(stock)
        patches.require_no_hooks(stock.model.diffusion_model)
        patches.require_plain_options(guider.model_options["transformer_options"])
        patches.require_plain_conditions(guider.conds)
        guider.model_patcher = _patcher_for(stock, spec)
    except Unsupported as error:
        _tell(error)
        _unload_ours(stock)
    if guider.model_patcher is stock:
        return executor(*arguments, **keywords)
    try:
        with keeping_pinned_weights(memory.current_loaded_models, stock):
            return executor(*arguments, **keywords)
    finally:
        guider.model_patcher.let_go()
        guider.model_patcher = stock


def _patcher_for(stock: Any, spec: ModelSpec) -> Patcher:
    dtype = stock.get_model_object("manual_cast_dtype") or stock.model_dtype()
    if stock.model not in _patchers or _patchers[stock.model].choices != (spec, dtype, stock.load_device):
        _unload_ours(stock)
        try:
            _patchers[stock.model] = Patcher(stock, spec, dtype)
        except CheckpointError as error:
            raise Unsupported(f"these weights ({error})") from None
    _patchers[stock.model].follow(stock)
    return _patchers[stock.model]


def _unload_ours(stock: Any) -> None:
    if ours := _patchers.get(stock.model):
        memory.unload_model_and_clones(ours, unload_additional_models=False)


def _tell(error: Unsupported) -> None:
    logging.warning("zimage cannot run %s, so ComfyUI's own code runs, which is slower.", error)


NODE_CLASS_MAPPINGS = {"ZImageAccelerate": Accelerate}
NODE_DISPLAY_NAME_MAPPINGS = {"ZImageAccelerate": "Accelerate Z-Image (zimage)"}
