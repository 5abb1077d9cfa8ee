"""ComfyUI's quantised safetensors: joins each weight with its scales and its layer's settings."""

import json
from dataclasses import replace
from typing import Any

from zimage.checkpoint.containers.headers import Header
from zimage.checkpoint.containers.stored import FLOAT_TYPES, LowBitLayout, OpenFile, Packing, Stored, swizzled_shape
from zimage.errors import CheckpointError
from zimage.formats.low_bits import PLANES
from zimage.formats.tensor import NVFP4_BLOCK

# For each of ComfyUI's formats, our mode and the type of the stored weight.
LAYER_FORMATS = {
    "float8_e4m3fn": ("fp8", "F8_E4M3"),
    "float8_e5m2": ("fp8", "F8_E5M2"),
    "int8_tensorwise": ("int8", "I8"),
    "nvfp4": ("nvfp4", "U8"),
    "mxfp8": ("fp8", "F8_E4M3"),
    "convrot_w4a4": ("int8", "I8"),
    "asym_w4a8_int8": ("int8", "I8"),
    "w6a8_int8": ("int8", "I8"),
}
GROUPED_FORMATS = ("asym_w4a8_int8", "w6a8_int8")
MXFP8_BLOCK = 32
PLAIN_FP8 = {dtype: name for name, (_, dtype) in LAYER_FORMATS.items() if name.startswith("float8")}
SETTINGS = {
    "format",
    "full_precision_matrix_mult",
    "convrot",
    "convrot_groupsize",
    "per_row",
    "orig_dtype",
    "orig_shape",
    "group_size",
    "quant_group_size",
    "linear_dtype",
}
# These tensors are a fixed scale for the activations. They are ignored, since we compute a scale for each row.
ACTIVATION_SCALES = ("input_scale", "scale_input")
MAX_SETTINGS_BYTES = 1 << 16


def with_scales_attached(header: Header, tensors: dict[str, Stored], prefix: str) -> dict[str, Stored]:
    """Returns one part's tensors, with each scale moved into its weight's `Packing`. Their names lack `prefix`."""
    tensors = {name: each for name, each in tensors.items() if name.rpartition(".")[2] != "scaled_fp8"}
    in_header = _json(header.metadata.get("_quantization_metadata", "{}"), "_quantization_metadata").get("layers", {})
    # The header may name a layer with all of the part's prefix, its last few words, or none of it.
    prefixes = [prefix[at:] for at in range(len(prefix) + 1) if at == 0 or prefix[at - 1] == "."]
    for name in list(tensors):
        if name not in tensors:  # It was a scale, and an earlier weight has taken it.
            continue
        is_fp8 = tensors[name].dtype in PLAIN_FP8
        if not (name.endswith(".weight") or is_fp8):
            continue
        layer = name.removesuffix(".weight")
        settings_tensor = tensors.pop(f"{layer}.comfy_quant", None)
        settings = next((in_header[start + layer] for start in prefixes if start + layer in in_header), None)
        if settings is None and settings_tensor:
            settings = _json(_text(settings_tensor), f"{layer}.comfy_quant")
        if settings is None and is_fp8:
            settings = {"format": PLAIN_FP8[tensors[name].dtype], "scaled": False}
        if settings is not None:
            tensors[name] = _packed(layer, tensors[name], dict(settings), tensors)
    return tensors


def _text(stored: Stored) -> bytes:
    data = bytearray(min(stored.end - stored.start, MAX_SETTINGS_BYTES))
    OpenFile(stored.file).read_into(data, stored.start)
    return bytes(data)


def _json(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{name} is not a JSON object ({error}); download the file again") from error


def _packed(layer: str, weight: Stored, settings: dict[str, Any], tensors: dict[str, Stored]) -> Stored:
    """Returns the weight with its packing, and removes its scales from `tensors`. Unused ones are refused later."""

    def refuse(fault: str) -> CheckpointError:
        return CheckpointError(f"the layer {layer} {fault}; use a file in BF16, FP8, INT8, NVFP4, W4A8 or GGUF")

    def take(ending: str, *counts: int) -> Stored | None:
        """Removes and returns a column of floats, which must have one of these lengths."""
        scale = tensors.pop(f"{layer}.{ending}", None)
        if scale is None:
            return None
        is_column = max(scale.shape[1:], default=1) <= 1
        if scale.dtype not in FLOAT_TYPES or scale.count not in counts or not is_column:
            raise refuse(f"has a {ending} of {list(scale.shape)} {scale.dtype}, which is not understood")
        return scale

    needs_scale = settings.pop("scaled", True)
    settings = settings.pop("params", {}) | settings
    if settings.get("format") not in LAYER_FORMATS:
        raise refuse(f"is in the format {settings.get('format')}, which zimage does not read")
    if unknown := sorted(settings.keys() - SETTINGS):
        raise refuse(f"has the setting {unknown[0]}, which is not understood")
    mode, dtype = LAYER_FORMATS[settings["format"]]
    if weight.dtype != dtype and not (mode == "fp8" and weight.dtype == "U8"):
        raise refuse(f"is said to be {settings['format']}, but is stored as {weight.dtype}")
    if needs_scale and len(weight.shape) != 2:
        raise refuse(f"is quantised, but is {list(weight.shape)} and not a matrix")
    for ending in ACTIVATION_SCALES:
        tensors.pop(f"{layer}.{ending}", None)

    def take_swizzled(block: int, dtypes: tuple[str, ...]) -> Stored | None:
        scale = tensors.pop(f"{layer}.weight_scale", None)
        tiled = swizzled_shape(shape[0], shape[1] // block)
        if scale and (scale.shape != tiled or scale.dtype not in dtypes or shape[1] % block):
            raise refuse(f"has a weight_scale of {list(scale.shape)} {scale.dtype}, not {list(tiled)} {dtypes[0]}")
        return scale

    name, shape = settings["format"], weight.shape
    rows = shape[0] if len(shape) == 2 else 1
    tensor_scale = low_bits = None
    block = {"nvfp4": NVFP4_BLOCK, "mxfp8": MXFP8_BLOCK}.get(name)
    if block and settings.get("group_size", block) != block:
        raise refuse(f"has a group_size of {settings['group_size']!r}, but {name} always has {block}")
    if name == "nvfp4":
        shape = rows, 2 * shape[1]
        scale, tensor_scale = take_swizzled(NVFP4_BLOCK, ("F8_E4M3", "U8")), take("weight_scale_2", 1)
    elif name == "mxfp8":
        scale = take_swizzled(MXFP8_BLOCK, ("F8_E8M0", "U8"))
    elif name in GROUPED_FORMATS:
        groups = tensors.pop(f"{layer}.weight_s_rel", None)
        if not groups or groups.shape[:-1] != (rows,) or groups.dtype not in (*FLOAT_TYPES, "F8_E4M3", "U8"):
            raise refuse(f"is {name}, but lacks a weight_s_rel for each of its rows")
        width = groups.shape[1] * int(settings.get("group_size", 16))
        bits = 8 * shape[1] / width
        if bits not in PLANES or width % 8 or f"{layer}.weight_correction" in tensors:
            raise refuse(f"is {name} of {bits:g} bits or with zero points, which zimage does not read")
        shape, scale = (rows, width), take("weight_s_channel", rows)
        low_bits = LowBitLayout(int(bits), groups, take("weight_codebook", 1 << int(bits)))
    else:
        scale = take("weight_scale", 1, rows) or take("scale_weight", 1, rows)
        if name == "convrot_w4a4":
            shape, low_bits = (rows, 2 * shape[1]), LowBitLayout(4)
    if needs_scale and not scale:
        raise refuse(f"is {name}, but lacks its weight_scale")
    if needs_scale and mode == "nvfp4" and not tensor_scale:
        raise refuse(f"is {name}, but lacks its weight_scale_2")
    group = settings.get("convrot_groupsize", 256) if settings.get("convrot") or low_bits else 1
    if group not in [4**power for power in range(7)] or (group > 1 and shape[1] % group):
        raise refuse(f"has a convrot_groupsize of {group!r}, but that must be a power of 4 that divides its rows")
    packing = Packing(
        mode,
        scale,
        tensor_scale,
        column_scale=take("pre_quant_scale", shape[1]) if len(shape) == 2 else None,
        group=int(group),
        weights_only=bool(settings.get("full_precision_matrix_mult")),
        block=block if name == "mxfp8" else None,
        low_bits=low_bits,
    )
    return replace(weight, dtype=dtype, shape=shape, packing=packing)
