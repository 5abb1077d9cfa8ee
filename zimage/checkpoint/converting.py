"""Writes a transformer in a quantised format that other programs read too, a tensor at a time."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from zimage import ops
from zimage.checkpoint import names
from zimage.checkpoint.containers import gguf_file
from zimage.checkpoint.containers.stored import BYTE_TYPES, FLOAT_TYPES, Stored, swizzled, swizzled_shape
from zimage.checkpoint.part import SETTINGS_KEY, Part
from zimage.checkpoint.reader import Reader
from zimage.checkpoint.variants import VARIANT_KEY
from zimage.errors import CheckpointError, InputError
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.rotation import group_for
from zimage.formats.tensor import NVFP4_BLOCK, count_blocks
from zimage.quant import quantize_tensor

PROJECTIONS = (".qkv", ".out", ".gate_up", ".down")
Entries = dict[str, tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class _Item:
    name: str
    parts: list[Stored]
    shape: tuple[int, ...]
    entries: Entries
    """The type and shape of each tensor that it becomes."""
    encode: Callable[[Tensor], list[Tensor]]


def converted(
    part: Part, variant: str | None, mode: str, device: torch.device, on_tensor: Callable[[int], None]
) -> Iterator[bytes]:
    """Yields the file's bytes. Block formats go into GGUF, and the others into ComfyUI's safetensors."""
    items = list(_items(part, mode))
    config = part.config
    entries = {name: entry for item in items for name, entry in item.entries.items()}
    settings = {"axes_dims": config.rope_axes, "axes_lens": config.rope_lengths, "rope_theta": config.rope_theta}
    metadata = {SETTINGS_KEY: json.dumps(settings | {"t_scale": config.time_scale, "norm_eps": config.eps})}
    if variant:
        metadata[VARIANT_KEY] = variant
    if mode in BLOCK_FORMATS:
        yield gguf_file.header_bytes(
            entries, {"general.architecture": "lumina2", "general.quantization_version": 2, **metadata}
        )
    else:
        yield _safetensors_header(entries, metadata)
    for item in items:
        values = torch.empty(item.shape, dtype=torch.float32, device=device)
        with Reader(device) as reader:
            reader.read(item.parts, values)
        if not values.isfinite().all():
            raise CheckpointError(f"{part.origin}: {item.name} has NaN or infinite values; download the file again")
        for tensor in item.encode(values):
            data = tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes()
            yield data + bytes(-len(data) % gguf_file.ALIGNMENT if mode in BLOCK_FORMATS else 0)
        on_tensor(len(items))


def _items(part: Part, mode: str) -> Iterator[_Item]:
    assert part.stored
    for own, spelled in names.dit_names(part.config, hub=False).items():
        parts = part.stored[own]
        for name, joined in zip(spelled, [parts] if len(spelled) == 1 else [[one] for one in parts], strict=True):
            shape = sum(one.shape[0] for one in joined), *joined[0].shape[1:]
            shape = (1, math.prod(shape)) if name.endswith("pad_token") else shape
            if own.endswith(PROJECTIONS):
                try:
                    yield _Item(name, joined, shape, *_quantized(name.removesuffix(".weight"), shape, mode))
                except InputError as error:
                    raise InputError(f"{name} cannot take {mode}: {error}") from None
            else:
                dtype = "F32" if len(shape) == 1 or shape[0] == 1 else "F16" if joined[0].dtype == "F16" else "BF16"
                yield _Item(name, joined, shape, {name: (dtype, shape)}, _cast_to(FLOAT_TYPES[dtype]))


def _cast_to(dtype: torch.dtype) -> Callable[[Tensor], list[Tensor]]:
    return lambda values: [values.to(dtype)]


def _quantized(layer: str, shape: tuple[int, ...], mode: str) -> tuple[Entries, Callable[[Tensor], list[Tensor]]]:
    rows, depth = shape
    group = group_for(mode, shape[1])
    if mode in BLOCK_FORMATS:
        count_blocks(shape, BLOCK_FORMATS[mode].values)
        return {f"{layer}.weight": (mode.upper(), shape)}, lambda values: [quantize_tensor(values, mode).data]
    entries: Entries
    settings: dict[str, object]
    if mode == "int8":
        settings = {"format": "int8_tensorwise", "convrot": group > 1, "convrot_groupsize": group}
        entries = {"weight": ("I8", shape), "weight_scale": ("F32", (rows, 1))}
    elif mode == "fp8":
        settings, entries = {"format": "float8_e4m3fn"}, {"weight": ("F8_E4M3", shape), "weight_scale": ("F32", ())}
    else:
        tiled = swizzled_shape(rows, count_blocks(shape, NVFP4_BLOCK))
        settings = {"format": "nvfp4"}
        entries = {
            "weight": ("U8", (rows, depth // 2)),
            "weight_scale": ("F8_E4M3", tiled),
            "weight_scale_2": ("F32", ()),
        }
    text = json.dumps(settings).encode()
    text += b" " * (-len(text) % 8)  # So that the next tensor is aligned.

    def encode(values: Tensor) -> list[Tensor]:
        if mode == "int8":
            tensors = list(ops.rotate_quantize(values, mode, group))
        else:
            tensors = list(ops.quantize(values, mode, "tensor" if mode == "fp8" else None))
        if mode == "nvfp4":
            tensors[1] = swizzled(tensors[1])
        return [*tensors, torch.tensor(list(text), dtype=torch.uint8)]

    entries["comfy_quant"] = "U8", (len(text),)
    return {f"{layer}.{ending}": entry for ending, entry in entries.items()}, encode


def _safetensors_header(entries: Entries, metadata: dict[str, str]) -> bytes:
    """The safetensors library would hold the whole file in memory."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape) in entries.items():
        start = end
        end = end + math.prod(shape) * (FLOAT_TYPES | BYTE_TYPES)[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
