"""Puts a checkpoint's networks on a device."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zimage import ops
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.checkpoint.table import StoredTable
from zimage.cuda.card import why_no_kernels
from zimage.cuda.launch import prepare
from zimage.model import PICTURE_OPS
from zimage.model.dit import DiT
from zimage.model.qwen import Qwen
from zimage.model.vae import Decoder
from zimage.model.weights import Table, Weights
from zimage.ops.variants import Variant

RANDOM_TABLE_ROWS = 1009


@dataclass(frozen=True)
class Networks:
    text_encoder: Qwen
    transformer: DiT
    vae: Decoder


class Arena:
    """One allocation for all of a network's tensors. Hundreds of separate ones are slower, and each is rounded up."""

    ALIGNMENT = 512

    def __init__(self, part: Part, device: torch.device, dtype: torch.dtype) -> None:
        size = sum(size + self.ALIGNMENT for size in part.sizes(dtype))
        self.free = torch.empty(size, dtype=torch.uint8, device=device)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken, self.free = self.free[:size], self.free[size + -size % self.ALIGNMENT :]
        return taken.view(dtype).view(shape)


def load_networks(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, meanwhile: Callable[[Networks], None]
) -> Networks:
    """While the weights are read, the kernels compile and then `meanwhile` runs. If it raises, the reading stops."""
    with Reader(device) as reader:
        networks = Networks(*(_build(part, reader, dtype) for part in checkpoint.parts))
        if why_no_kernels(device) is None:
            variants = Variant(ops.activation_dtype(dtype)), Variant(torch.float32)
            prepare(device, (source for op in PICTURE_OPS for variant in variants for source in op.sources[variant]))
        meanwhile(networks)
    return networks


class _Loader:
    def __init__(self, part: Part, reader: Reader, dtype: torch.dtype) -> None:
        self.stored, self.reader = part.stored, reader
        self.arena = Arena(part, reader.device, dtype) if reader.device.type == "cuda" else None

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        device = self.reader.device
        tensor = self.arena.take(shape, dtype) if self.arena else torch.empty(shape, dtype=dtype, device=device)
        return _random(name, tensor) if self.stored is None else self.reader.read(self.stored[name], tensor)

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Table:
        if self.stored is not None:
            return StoredTable(self.stored[name][0], dtype)
        few = _random(name, torch.empty(RANDOM_TABLE_ROWS, *shape[1:], dtype=dtype, device="cpu"))
        return lambda ids: few[[index % len(few) for index in ids]]


def _build(part: Part, reader: Reader, dtype: torch.dtype) -> Any:
    return part.kind.network(part.config, Weights(_Loader(part, reader, dtype), reader.device, dtype))


def _random(name: str, tensor: Tensor) -> Tensor:
    """Values that keep activations near 1, the same in every type. Zeros would run faster than real weights do."""
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    mean = float("norm" in name and not name.endswith("bias"))
    deviation = math.prod(tensor.shape[1:]) ** -0.5 if tensor.ndim > 1 else 0.1
    for piece in tensor.view(-1).split(1 << 24):
        piece.copy_(torch.empty_like(piece, dtype=torch.bfloat16).normal_(mean, deviation, generator=generator))
    return tensor
