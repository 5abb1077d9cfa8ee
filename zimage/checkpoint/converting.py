"""Writes a transformer in a quantised format that other programs read too, a tensor at a time."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from zimage import ops
from zimage.checkpoint import names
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
# The type and shape of each tensor in the new file, by its name.
Entries = dict[str, tuple[str, tuple[int, ...]]]


class _Encoding(NamedTuple):
    entries: Entries
    encode: Callable[[Tensor], list[Tensor]]
    """Turns the weight's FP32 values into one tensor for each entry."""


@dataclass(frozen=True)
class _Weight:
    name: str
    pieces: list[Stored]
    """The tensors of the old file that are joined, row after row, to make it."""
    shape: tuple[int, ...]
    encoding: _Encoding


def converted_bytes(
    part: Part, variant: str | None, mode: str, device: torch.device, on_tensor: Callable[[int], None]
) -> Iterator[bytes]:
    """Yields the file's bytes. Block formats go into GGUF, and the others into ComfyUI's safetensors.

    `on_tensor` is called after each weight, with the total number of weights.
    """
    weights = list(_weights(part, mode))
    entries = {name: entry for weight in weights for name, entry in weight.encoding.entries.items()}
    is_gguf = mode in BLOCK_FORMATS
    make_header = _gguf_header if is_gguf else _safetensors_header
    alignment = gguf.GGUF_DEFAULT_ALIGNMENT if is_gguf else 1

    def padded(data: bytes) -> bytes:
        return data + bytes(-len(data) % alignment)

    yield padded(make_header(entries, _metadata(part, variant)))
    for weight in weights:
        values = torch.empty(weight.shape, dtype=torch.float32, device=device)
        with Reader(device) as reader:
            reader.read(weight.pieces, values)
        if not values.isfinite().all():
            raise CheckpointError(f"{part.origin}: {weight.name} has NaN or infinite values; download the file again")
        for tensor in weight.encoding.encode(values):
            yield padded(tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes())
        on_tensor(len(weights))


def _metadata(part: Part, variant: str | None) -> dict[str, str]:
    """Returns what a reader cannot tell from the tensors' shapes."""
    config = part.config
    settings = {
        "axes_dims": config.rope_axes,
        "axes_lens": config.rope_lengths,
        "rope_theta": config.rope_theta,
        "t_scale": config.time_scale,
        "norm_eps": config.eps,
    }
    metadata = {SETTINGS_KEY: json.dumps(settings)}
    if variant:
        metadata[VARIANT_KEY] = variant
    return metadata


def _weights(part: Part, mode: str) -> Iterator[_Weight]:
    """Yields the weights under the names of ComfyUI's single file. Only the blocks' projections are quantised."""
    assert part.stored
    for own_name, file_names in names.dit_names(part.config, hub=False).items():
        stored = part.stored[own_name]
        # The old file may have q, k and v apart, where the new one has a single name for them.
        pieces_of_each = [stored] if len(file_names) == 1 else [[piece] for piece in stored]
        for name, pieces in zip(file_names, pieces_of_each, strict=True):
            shape = sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]
            if name.endswith("pad_token"):
                shape = 1, math.prod(shape)
            if not own_name.endswith(PROJECTIONS):
                yield _Weight(name, pieces, shape, _as_floats(name, shape, pieces[0].dtype))
                continue
            try:
                encoding = (_as_blocks if mode in BLOCK_FORMATS else _as_comfy_layer)(name, shape, mode)
            except InputError as error:
                raise InputError(f"{name} cannot be stored as {mode}: {error}") from None
            yield _Weight(name, pieces, shape, encoding)


def _as_floats(name: str, shape: tuple[int, ...], stored_dtype: str) -> _Encoding:
    """Vectors are written in FP32. Matrices are written in BF16, unless they were FP16."""
    if len(shape) == 1 or shape[0] == 1:
        dtype = "F32"
    elif stored_dtype == "F16":
        dtype = "F16"
    else:
        dtype = "BF16"
    return _Encoding({name: (dtype, shape)}, lambda values: [values.to(FLOAT_TYPES[dtype])])


def _as_blocks(name: str, shape: tuple[int, ...], mode: str) -> _Encoding:
    count_blocks(shape, BLOCK_FORMATS[mode].values)  # This raises if the rows are not whole blocks.
    return _Encoding({name: (mode.upper(), shape)}, lambda values: [quantize_tensor(values, mode).data])


def _as_comfy_layer(name: str, shape: tuple[int, ...], mode: str) -> _Encoding:
    """ComfyUI stores a quantised weight, then its scales, and then the layer's settings as a tensor of JSON."""
    rows, depth = shape
    group = group_for(mode, depth)
    entries: Entries
    settings: dict[str, object]
    if mode == "int8":
        settings = {"format": "int8_tensorwise", "convrot": group > 1, "convrot_groupsize": group}
        entries = {"weight": ("I8", shape), "weight_scale": ("F32", (rows, 1))}
    elif mode == "fp8":
        settings = {"format": "float8_e4m3fn"}
        entries = {"weight": ("F8_E4M3", shape), "weight_scale": ("F32", ())}
    else:
        settings = {"format": "nvfp4"}
        entries = {
            "weight": ("U8", (rows, depth // 2)),
            "weight_scale": ("F8_E4M3", swizzled_shape(rows, count_blocks(shape, NVFP4_BLOCK))),
            "weight_scale_2": ("F32", ()),
        }
    text = json.dumps(settings).encode()
    text += b" " * (-len(text) % 8)  # The padding keeps the next tensor aligned.
    entries["comfy_quant"] = "U8", (len(text),)

    def encode(values: Tensor) -> list[Tensor]:
        tensors: tuple[Tensor, ...]
        if mode == "int8":
            tensors = ops.rotate_quantize(values, mode, group)
        elif mode == "fp8":
            tensors = ops.quantize(values, mode, "tensor")
        else:
            codes, block_scales, tensor_scale = ops.quantize(values, mode)
            tensors = codes, swizzled(block_scales), tensor_scale
        return [*tensors, torch.tensor(list(text), dtype=torch.uint8)]

    layer = name.removesuffix(".weight")
    return _Encoding({f"{layer}.{ending}": entry for ending, entry in entries.items()}, encode)


def _gguf_header(entries: Entries, metadata: dict[str, str]) -> bytes:
    """GGUFWriter does not get the tensors too: it writes them with NumPy, which can miss that the disk is full."""
    writer = gguf.GGUFWriter(None, "lumina2")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        writer.add_string(key, value)
    for name, (dtype, shape) in entries.items():
        ggml_type = gguf.GGMLQuantizationType[dtype]
        byte_shape = gguf.quant_shape_to_byte_shape(shape, ggml_type)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), ggml_type)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header.gguf")
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        return path.read_bytes()


def _safetensors_header(entries: Entries, metadata: dict[str, str]) -> bytes:
    """The safetensors library is not used, since it would hold the whole file in memory."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape) in entries.items():
        start = end
        end = start + math.prod(shape) * (FLOAT_TYPES | BYTE_TYPES)[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
