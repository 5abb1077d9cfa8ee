"""Reads a live diffusers transformer: its weights, its LoRAs, and anything that only its own code can honour.

A script may change the model between any two steps, and need not say so. So this runs at every step, and is quick.
"""

import sys
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_z_image as stock
from torch import Tensor, nn

from zimage.hosts.diffusers.parking import bring_to_input
from zimage.hosts.diffusers.stock_layers import StockLayers
from zimage.hosts.guest import Unsupported
from zimage.hosts.loras import Change


class Adapter(NamedTuple):
    """One of PEFT's LoRAs on one layer."""

    weight: str
    down: Tensor
    up: Tensor
    scaling: float
    magnitude: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.down, self.up] if self.magnitude is None else [self.down, self.up, self.magnitude]

    def as_change(self) -> Change:
        factors = {"down": self.down, "up": self.up}
        if self.magnitude is None:
            return Change(self.weight, factors, self.scaling)
        # A DoRA's lengths are those of the scaled sum, so the scaling goes into alpha and not into the strength.
        alpha = torch.tensor(self.scaling * len(self.down))
        return Change(self.weight, factors | {"alpha": alpha, "magnitude": self.magnitude})


class Survey:
    def __init__(self, transformer: nn.Module, stock_layers: StockLayers, lora_scale: float) -> None:
        """Raises `Unsupported` if the stock code would do anything that ours would leave out."""
        self.weights: dict[str, Tensor] = {}
        """By their names in a state dict without LoRAs."""
        self.adapters: list[Adapter] = []
        self.layers: dict[str, object] = {"": transformer, "rope_embedder": transformer.rope_embedder}
        self.lora_scale = lora_scale
        self.lora_class = getattr(sys.modules.get("peft.tuners.lora"), "Linear", None)
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            raise Unsupported("a hook on every module")
        if type(transformer).forward is not stock.ZImageTransformer2DModel.forward:
            raise Unsupported(f"{type(transformer).__name__}'s own forward")
        self._read(transformer, "")
        stock_layers.require_same(self.layers)

    def _read(self, module: nn.Module, prefix: str) -> None:
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.weights[prefix + name] = _plain(parameter, prefix)
        children: dict[str, Any] = module._modules
        for name, child in children.items():
            path = prefix + name
            if type(child) is self.lora_class:
                _refuse_hooks(child, path)
                self._read_loras(child, path)
                child = child.base_layer
            if child is not None:
                _refuse_changes(child, path)
                self.layers[path] = child
                self._read(child, f"{path}.")

    def _read_loras(self, layer: Any, path: str) -> None:
        if layer.disable_adapters and layer.merged:
            layer.unmerge()  # PEFT's own forward begins with this.
        if layer.disable_adapters or layer.merged:
            return
        for name in layer.active_adapters:
            if name not in layer.lora_A:
                continue
            down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
            for factor in (down, up):
                if type(factor) is not nn.Linear:
                    raise Unsupported(f"the {type(factor).__name__} in the LoRA at {path}")
                _refuse_hooks(factor, path)
            is_dora = layer.use_dora[name]
            if up.bias is not None or (name in layer.lora_variant and not is_dora):
                raise Unsupported(f"the kind of LoRA that {name} is")
            if dropout.training and not isinstance(dropout, nn.Identity):
                raise Unsupported("a LoRA's dropout")
            magnitude = layer.lora_magnitude_vector[name].weight if is_dora else None
            scaling = layer.scaling[name] * self.lora_scale
            self.adapters.append(Adapter(f"{path}.weight", down.weight, up.weight, scaling, magnitude))


def _plain(parameter: Tensor, prefix: str) -> Tensor:
    if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.dtype.itemsize < 2:
        raise Unsupported(f"the quantised or offloaded weights of {prefix.rstrip('.') or 'the transformer'}")
    return parameter


def _refuse_changes(module: Any, path: str) -> None:
    _refuse_hooks(module, path)
    if type(module) is Attention:
        processor = module.processor
        if type(processor) is not stock.ZSingleStreamAttnProcessor or processor._parallel_config:
            raise Unsupported(f"the attention processor {type(processor).__name__}")


def _refuse_hooks(module: nn.Module, path: str) -> None:
    has_pre_hook = any(hook is not bring_to_input for hook in module._forward_pre_hooks.values())
    # diffusers and accelerate attach their hooks by replacing `forward`, and remove them by putting the old one back.
    forward = module.__dict__.get("forward")
    is_replaced = forward is not None and getattr(forward, "__func__", None) is not type(module).forward
    if has_pre_hook or is_replaced or module._forward_hooks:
        raise Unsupported(f"the hook on {path}")
