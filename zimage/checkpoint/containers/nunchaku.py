"""Nunchaku's safetensors: makes one packed weight of each layer's tensors, under diffusers' names."""

import json
from dataclasses import replace
from typing import Any

from zimage.checkpoint.containers.headers import Header
from zimage.checkpoint.containers.stored import FLOAT_TYPES, Packing, Stored, SvdQuantLayout
from zimage.errors import CheckpointError
from zimage.formats.rotation import group_for
from zimage.formats.svdquant import FP4_GROUP, INT4_GROUP, RANK_TILE, TILE

# Nunchaku's layers, and those of diffusers whose rows they hold, in order.
LAYERS = {
    "attention.to_qkv": ["attention.to_q", "attention.to_k", "attention.to_v"],
    "feed_forward.net.0.proj": ["feed_forward.w3", "feed_forward.w1"],
    "feed_forward.net.2": ["feed_forward.w2"],
}
QUANTIZED_LAYERS = (*LAYERS, "attention.to_out.0")
# For each type that the header can name, the values in a group and the types of their scale.
TYPES = {"int4": (INT4_GROUP, tuple(FLOAT_TYPES)), "fp4_e2m1_all": (FP4_GROUP, ("F8_E4M3",))}


def is_nunchaku(header: Header) -> bool:
    return any(name.endswith(".wscales") for name in header.tensors)


def in_diffusers_terms(header: Header) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Returns the tensors, and the values of config.json."""
    declared_type = _declared_type(json.loads(header.metadata.get("quantization_config", "{}")))
    tensors = dict(header.tensors)
    for layer in [name.removesuffix(".wscales") for name in tensors if name.endswith(".wscales")]:
        if not layer.endswith(QUANTIZED_LAYERS):
            raise _refusal(layer, "is none of the projections of Z-Image's transformer")
        if f"{layer}.weight" in tensors:
            raise _refusal(layer, "also has a plain weight")
        tensors[f"{layer}.weight"] = _packed(layer, tensors, declared_type)
    for name in list(tensors):
        for joined, layers in LAYERS.items():
            if name.endswith(f".{joined}.weight"):
                block = name.removesuffix(f"{joined}.weight")
                names = [f"{block}{layer}.weight" for layer in layers]
                if twice := sorted(tensors.keys() & names):
                    raise CheckpointError(f"it has both {name} and {twice[0]}; download the file again")
                tensors |= zip(names, _split(block + joined, tensors.pop(name), len(layers)), strict=True)
    return tensors, dict(json.loads(header.metadata.get("config", "{}")))


def _refusal(layer: str, fault: str) -> CheckpointError:
    return CheckpointError(
        f"the layer {layer} is quantised for Nunchaku, but {fault}; use its INT4 or FP4 file of Z-Image"
    )


def _declared_type(settings: dict[str, Any]) -> str | None:
    """The settings of the activations do not matter, since ours have eight bits. The shapes show all the others."""
    method, weight_type = settings.get("method", "svdquant"), settings.get("weight", {}).get("dtype")
    if method != "svdquant" or weight_type not in (None, *TYPES):
        raise CheckpointError(
            f"it is quantised by {method!r} to {weight_type!r}, but of Nunchaku's files zimage reads only svdquant, "
            f"in {' or '.join(TYPES)}"
        )
    return str(weight_type) if weight_type else None


def _packed(layer: str, tensors: dict[str, Stored], declared_type: str | None) -> Stored:
    """Returns the layer's weight, and removes what it is made of from `tensors`. The rest is refused later."""

    def matrix_shape(ending: str) -> tuple[int, ...]:
        if (tensor := tensors.get(f"{layer}.{ending}")) is None or len(tensor.shape) != 2:
            raise _refusal(layer, f"lacks the matrix {ending}")
        return tensor.shape

    def take(ending: str, *shape: int, dtypes: tuple[str, ...] = tuple(FLOAT_TYPES)) -> Stored:
        if (tensor := tensors.pop(f"{layer}.{ending}", None)) is None:
            raise _refusal(layer, f"lacks its {ending}")
        if (tensor.shape or (1,)) != shape or tensor.dtype not in dtypes:
            raise _refusal(layer, f"its {ending} is {list(tensor.shape)} {tensor.dtype}, not {list(shape)} {dtypes[0]}")
        return tensor

    def take_optional(ending: str, size: int) -> Stored | None:
        return take(ending, size) if f"{layer}.{ending}" in tensors else None

    rows, row_bytes = matrix_shape("qweight")
    width, rank = 2 * row_bytes, matrix_shape("proj_up")[1]
    if not (rows and width and rank) or rows % TILE or width % TILE or rank % RANK_TILE:
        raise _refusal(layer, f"{rows} by {width} with a rank of {rank} is not whole tiles")
    has_fp8_scales = tensors[f"{layer}.wscales"].dtype == "F8_E4M3"
    group, scale_types = TYPES[declared_type or ("fp4_e2m1_all" if has_fp8_scales else "int4")]
    tensors.pop(f"{layer}.smooth_factor_orig", None)  # Nunchaku does not use it either.
    layout = SvdQuantLayout(
        group_scales=take("wscales", width // group, rows, dtypes=scale_types),
        smoothing=take("smooth_factor", width),
        up=take("proj_up", rows, rank),
        down=take("proj_down", width, rank),
        row_factors=take_optional("wcscales", rows),
        factor=take_optional("wtscale", 1),
    )
    packing = Packing("int8", group=group_for("int8", width), low_bits=layout)
    return replace(take("qweight", rows, row_bytes, dtypes=("I8",)), shape=(rows, width), packing=packing)


def _split(layer: str, weight: Stored, count: int) -> list[Stored]:
    """Returns equal runs of the weight's rows. A run of whole tiles lies together in each tensor of the file."""
    packing = weight.packing
    if len(weight.shape) != 2 or not weight.count or weight.shape[0] % (count * (TILE if packing else 1)):
        raise _refusal(layer, f"{list(weight.shape)} cannot be split into {count} layers")

    def share(tensor: Stored, index: int, row_axis: int = 0) -> Stored:
        start, size = tensor.span(index * tensor.count // count, tensor.count // count)
        shape = tuple(length // count if axis == row_axis else length for axis, length in enumerate(tensor.shape))
        return replace(tensor, shape=shape, start=start, end=start + size)

    def piece(index: int) -> Stored:
        if not packing:
            return share(weight, index)
        layout = packing.low_bits
        assert isinstance(layout, SvdQuantLayout)
        layout = replace(
            layout,
            group_scales=share(layout.group_scales, index, row_axis=1),
            up=share(layout.up, index),
            row_factors=layout.row_factors and share(layout.row_factors, index),
        )
        return replace(share(weight, index), packing=replace(packing, low_bits=layout))

    return [piece(index) for index in range(count)]
