"""What other nodes have done to a model: LoRAs become ours, and whatever we would leave out is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from zimage.hosts.guest import Unsupported
from zimage.hosts.loras import Change

PREFIX = "diffusion_model."
STOCK_PATCHERS = ("ModelPatcher", "ModelPatcherDynamic")
# What each of ComfyUI's adapters holds, in its order. We have no use for the parts that are None here.
ADAPTER_PARTS = {
    "lora": ("up", "down", "alpha", None, None, None),
    "loha": ("hada1_a", "hada1_b", "alpha", "hada2_a", "hada2_b", None, None, None),
    "lokr": ("w1", "w2", "alpha", "w1_a", "w1_b", "w2_a", "w2_b", None, None),
}
CONTROL_PLACES = ("noise_refiner", "double_block")
# Beside its patches and wrappers, the stock transformer reads only these of its options.
OPTIONS_INSIDE = ("rope_options", "optimized_attention_override")
# These only skip whole steps. Another wrapper might reach into the stock transformer, which is not loaded.
KNOWN_WRAPPERS = ("easycache",)
REFERENCE_CONDITIONS = ("reference_latents", "reference_latents_text_embeds")


def require_z_image(diffusion_model: nn.Module | None) -> None:
    """Lumina 2 and Z-Image's relatives share its class, and are told apart by their settings."""
    is_z_image = (
        type(diffusion_model).__name__ == "NextDiT"
        and getattr(diffusion_model, "pad_tokens_multiple", None) == 32
        and getattr(diffusion_model, "siglip_embedder", None) is None
    )
    if not is_z_image:
        raise Unsupported("a model other than Z-Image")


def require_plain_patcher(patcher: Any) -> None:
    if type(patcher).__name__ not in STOCK_PATCHERS:
        raise Unsupported(f"a model from this loader ({type(patcher).__name__})")
    for attribute, what in [
        ("hook_patches", "hooked LoRAs"),
        ("injections", "injected modules, such as a bypass LoRA's"),
        ("weight_wrapper_patches", "weight wrappers"),
    ]:
        if getattr(patcher, attribute):
            raise Unsupported(what)
    if patcher.get_additional_models_with_key("multigpu"):
        raise Unsupported("one model on several GPUs")
    if replaced := [name for name in patcher.object_patches if name.startswith("diffusion_model")]:
        raise Unsupported(f"a replaced {replaced[0]}")


def require_no_hooks(diffusion_model: nn.Module) -> None:
    for name, module in diffusion_model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks or vars(module).keys() & {"forward", "_forward"}:
            raise Unsupported(f"the hook on {name or 'the transformer'}")


def require_plain_options(options: Mapping[str, Any]) -> None:
    """`options` are ComfyUI's `transformer_options`."""
    if inside := [name for name in OPTIONS_INSIDE if options.get(name)]:
        raise Unsupported(inside[0])
    for place in CONTROL_PLACES:
        for patch in options.get("patches", {}).get(place, ()):
            if type(patch).__name__ != "ZImageControlPatch":
                raise Unsupported(f"the patch {type(patch).__name__}")
            if any(each is not None and len(each) > 1 for each in (patch.image, patch.inpaint_image, patch.mask)):
                raise Unsupported("a batch of control images")
    for place in ("diffusion_model", "apply_model"):
        for key, wrappers in options.get("wrappers", {}).get(place, {}).items():
            if wrappers and key not in KNOWN_WRAPPERS:
                raise Unsupported(f"the wrapper {key or 'of another node'}")


def require_plain_conditions(conditions: Mapping[str, list[dict[str, Any]]]) -> None:
    for condition in (each for own in conditions.values() for each in own or ()):
        if any(condition.get(name) for name in REFERENCE_CONDITIONS):
            raise Unsupported("reference pictures")
        if condition.get("hooks"):
            raise Unsupported("conditioning with hooks")


def changes_of(patches: Mapping[str, list[tuple[Any, ...]]]) -> Iterator[Change]:
    """`patches` are a ModelPatcher's, by the weights' names."""
    for key, entries in patches.items():
        for strength, patch, model_strength, offset, function in entries:
            is_rows = offset is None or offset[0] == 0
            if model_strength != 1 or function is not None or not is_rows or not key.startswith(PREFIX):
                raise Unsupported("a merge of models")
            yield Change(key.removeprefix(PREFIX), _factors(patch), strength, offset and offset[1:])


def _factors(patch: Any) -> dict[str, torch.Tensor]:
    if isinstance(patch, tuple) and patch[0] == "diff" and len(patch[1]) == 1:
        return {"diff": patch[1][0]}
    roles = ADAPTER_PARTS.get(getattr(patch, "name", ""))
    if roles is None or len(roles) != len(patch.weights):
        raise Unsupported(f"a change of weights of the kind {getattr(patch, 'name', 'that merging makes')}")
    factors = {}
    for role, part in zip(roles, patch.weights, strict=True):
        if part is not None:
            if role is None:
                raise Unsupported("a DoRA, or a LoRA that is for convolutions")
            factors[role] = torch.as_tensor(part)
    return factors
