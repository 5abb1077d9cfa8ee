"""Whether a module of diffusers or transformers is wholly described by its config and its weights."""

import copy
from typing import Any

import torch
from torch import nn

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
STOCK_PACKAGES = ("diffusers.", "transformers.")


def is_unchanged(value: Any) -> bool:
    """Only those two are read, so a module with other layers, hooks or code would not do here what it does alone."""
    is_stock = isinstance(value, nn.Module) and type(value).__module__.startswith(STOCK_PACKAGES)
    if not (is_stock and hasattr(value, "config")):
        return False
    if any(vars(nn.modules.module)[f"_global{name}"] for name in HOOKS):
        return False
    return all(map(_runs_its_own_methods, value.modules())) and _layers(value) == _layers(_built_anew(value))


def _runs_its_own_methods(module: nn.Module) -> bool:
    for name, attribute in vars(module).items():
        method = getattr(type(module), name, None)
        # A library that has removed its hook leaves the bound method in the instance.
        if callable(method) and getattr(attribute, "__func__", attribute) is not method:
            return False
    # transformers adds hooks of its own, which only collect the hidden states.
    hooks = [hook for name in HOOKS for hook in vars(module)[name].values()]
    return all(str(hook.__module__).startswith("transformers.") for hook in hooks)


def _built_anew(module: Any) -> nn.Module:
    build = getattr(type(module), "from_config", type(module))
    with torch.device("meta"):
        return build(copy.deepcopy(module.config))


def _layers(module: nn.Module) -> list[tuple[object, ...]]:
    """`extra_repr` has a layer's settings, such as a convolution's padding mode."""
    return [
        (name, type(layer), layer.extra_repr(), type(getattr(layer, "processor", None)))
        for name, layer in module.named_modules()
    ]
