"""Puts a checkpoint's networks on a device."""

import math
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zimage import ops
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import THREADS, Reader
from zimage.cuda.card import card, why_no_kernels
from zimage.cuda.launch import library
from zimage.model.dit import DiT
from zimage.model.qwen import Qwen
from zimage.model.vae import Decoder
from zimage.model.weights import Weights


@dataclass(frozen=True)
class Networks:
    text_encoder: Qwen
    transformer: DiT
    vae: Decoder


class Arena:
    """One allocation for all of a network's tensors. Hundreds of separate ones are slower, and each is rounded up."""

    ALIGNMENT = 512

    def __init__(self, part: Part, device: torch.device, dtype: torch.dtype) -> None:
        size = sum(size + self.ALIGNMENT for size in part.sizes(dtype, device))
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
            sm = card(device).sm
            with ThreadPoolExecutor(THREADS, "zimage-compiler") as compilers:
                # A failure here is left for the call that needs the kernel to report.
                for source in (source for op in ops.OPS.values() for source in op.sources if source.runs_on(sm)):
                    compilers.submit(library, source, sm)
        meanwhile(networks)
    return networks


def _build(part: Part, reader: Reader, dtype: torch.dtype) -> Any:
    arena = Arena(part, reader.device, dtype) if reader.device.type == "cuda" else None

    def provide(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = (
            arena.take(shape, dtype)
            if arena and device.type == "cuda"
            else torch.empty(shape, dtype=dtype, device=device)
        )
        return _random(name, tensor, reader.device) if part.stored is None else reader.read(part.stored[name], tensor)

    return part.kind.network(part.config, Weights(provide, reader.device, dtype))


def _random(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Values that keep activations near 1, the same in every type. Zeros would run faster than real weights do."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    mean = float("norm" in name and not name.endswith("bias"))
    deviation = math.prod(tensor.shape[1:]) ** -0.5 if tensor.ndim > 1 else 0.1
    for piece in tensor.view(-1).split(1 << 24):
        piece.copy_(
            torch.empty_like(piece, dtype=torch.bfloat16, device=device).normal_(mean, deviation, generator=generator)
        )
    return tensor
