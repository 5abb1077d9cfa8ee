"""Our weights as one more of ComfyUI's models, which it loads, shrinks and unloads to make room."""

import copy
from typing import Any

import comfy.model_management as memory
import comfy.model_patcher
import comfy.patcher_extension as extension
import torch
from comfy.cli_args import args

from zimage.devices import GIB
from zimage.hosts.comfyui import patches
from zimage.hosts.comfyui.diffusion_model import DiffusionModel, transformer_of
from zimage.hosts.guest import tell_if_no_kernels
from zimage.hosts.loras import HostLoras
from zimage.loading.merging import ActiveLoras
from zimage.request.model import ModelSpec

# While the sampler has this patcher in the place of the stock one, it finds these of the stock one's on it.
BORROWED = ("object_patches", "model_options", "wrappers", "callbacks", "attachments", "additional_models")
# ComfyUI cannot ask for memory back in the middle of a sampling, so our caches leave this much free.
KEPT_FOR_SAMPLING = 6 * GIB
# ComfyUI asks for this many bytes to free all of a model's memory. Infinity would not convert to an integer.
EVERYTHING = 1e32


class Runner(torch.nn.Module):
    """It stands in the stock transformer's place, and is called through the same wrappers."""

    def __init__(self, model: DiffusionModel) -> None:
        super().__init__()
        self.run, self.dtype = model, model.transformer.dtype

    def forward(
        self, x: Any, timesteps: Any, context: Any, num_tokens: int, attention_mask: Any = None, **more: Any
    ) -> Any:
        memory.throw_exception_if_processing_interrupted()
        options = more.get("transformer_options", {})
        wrappers = extension.get_all_wrappers(extension.WrappersMP.DIFFUSION_MODEL, options)
        executor = extension.WrapperExecutor.new_class_executor(self.run, self, wrappers)
        return executor.execute(x, timesteps, context, num_tokens, attention_mask, **more)


class Patcher(comfy.model_patcher.ModelPatcher):
    def __init__(self, stock: Any, spec: ModelSpec, dtype: torch.dtype) -> None:
        unload_stock(stock)
        self.transformer = transformer_of(
            stock.model.diffusion_model,
            device=stock.load_device,
            dtype=dtype,
            quant=spec.quant,
            attention=spec.attention,
        )
        tell_if_no_kernels(self.transformer.device)
        if getattr(args, "disable_cuda_graphs", False):  # An older ComfyUI has no such flag.
            self.transformer.graphs.turn_off()
        # The copy shares the stock model's settings. It has its own modules, and its own count of loaded bytes.
        model = copy.copy(stock.model)
        model._modules = model._modules | {"diffusion_model": Runner(DiffusionModel(self.transformer))}
        model.device, model.current_patcher = stock.offload_device, None
        super().__init__(model, stock.load_device, stock.offload_device, self.transformer.footprint.total)
        self.choices = spec, dtype, stock.load_device
        self.host_loras = HostLoras(self.transformer.part)
        self.loras: ActiveLoras = ()
        self.loras_uuid: object = None

    def follow(self, stock: Any) -> None:
        """Takes on the LoRAs and the other patches of the model that a sampler was given."""
        if stock.patches_uuid != self.loras_uuid:
            self.loras = self.host_loras.convert(patches.changes_of(stock.patches))
            self.loras_uuid = stock.patches_uuid
        if stock.loaded_size():
            unload_stock(stock)
        self.unpatch_model(unpatch_weights=False)
        for name in BORROWED:
            setattr(self, name, getattr(stock, name))

    def let_go(self) -> None:
        """The stock model's patches hold other models, such as a ControlNet, which ComfyUI must be free to drop."""
        for name in BORROWED:
            setattr(self, name, {"transformer_options": {}} if name == "model_options" else {})

    def model_size(self) -> int:
        return self.transformer.footprint.total + self.transformer.cached_bytes

    def loaded_size(self) -> int:
        return self.transformer.resident_bytes

    def partially_load(self, device_to: Any, extra_memory: float = 0, force_patch_weights: bool = False) -> int:
        """ComfyUI calls this before each sampling, once it has made room. Merging the LoRAs needs some of that room."""
        before = self.loaded_size()
        self.patch_model(load_weights=False)
        self.transformer.use_loras(self.loras)
        spare = memory.get_free_memory(device_to) + self.loaded_size() - self.transformer.footprint.total
        self.transformer.fit(before + extra_memory, spare, max(0, spare - KEPT_FOR_SAMPLING))
        self.model.device = device_to
        return self.loaded_size() - before

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, force_patch_weights: bool = False) -> int:
        before = self.loaded_size()
        self.transformer.release(memory_to_free)
        return before - self.loaded_size()

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:
            self.transformer.set_aside()
        return super().detach(unpatch_all)


def unload_stock(stock: Any) -> None:
    """The card then holds one copy of the weights, and the stock ones have no LoRA in them."""
    if stock.is_dynamic():
        # Unloading it whole would copy the last workflow's sigmas into the model's own, and so change later pictures.
        stock.partially_unload(stock.offload_device, EVERYTHING)
    memory.unload_model_and_clones(stock, unload_additional_models=False)
    stock.unpatch_model(torch.device("cpu"))
