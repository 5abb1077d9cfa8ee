"""Between PIL pictures and tensors."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from zimage.errors import NotFiniteError
from zimage.formats.numbers import exact_quotient

# A picture stays as its last stage left it, on the device or as bytes, since a large one is slow to convert.
Picture = Tensor | Image.Image


def to_tensor(picture: Picture, device: torch.device | None = None) -> Tensor:
    """Returns [height, width, 3], or [height, width] for a grey picture, from 0 to 1. Only bytes cross to a device."""
    if isinstance(picture, Tensor):
        return picture
    return from_bytes(to_bytes(picture, device or torch.device("cpu")))


def to_pil(picture: Picture) -> Image.Image:
    """A tensor is rounded on its device, so only bytes cross to the host."""
    if isinstance(picture, Image.Image):
        return picture
    return Image.fromarray(to_bytes(picture, torch.device("cpu")).numpy())


def to_bytes(picture: Picture, device: torch.device) -> Tensor:
    if isinstance(picture, Image.Image):
        return torch.from_numpy(np.array(picture)).to(device)
    return picture.mul(255).round_().to(torch.uint8).to(device)


def from_bytes(pixels: Tensor) -> Tensor:
    return exact_quotient(pixels.float(), 255)


def size_of(picture: Picture) -> tuple[int, int]:
    return picture.size if isinstance(picture, Image.Image) else (picture.shape[1], picture.shape[0])


def is_finite(x: Tensor) -> bool:
    """Any NaN or infinity reaches the sum, which takes one kernel where `isfinite().all()` takes five."""
    return math.isfinite(x.sum(dtype=torch.float32).item())


def require_finite(x: Tensor, stage: str, dtype: torch.dtype) -> Tensor:
    """Rounding would turn NaN into black, so each stage's result is checked."""
    if not is_finite(x):
        other = ", or try `dtype=bfloat16` or `dtype=float32`" if dtype == torch.float16 else ""
        raise NotFiniteError(
            f"the {stage} gave NaN or infinity; its weights may be damaged, so download them again{other}"
        )
    return x


def middle_of(picture: Picture, size: tuple[int, int]) -> Picture:
    width, height = size_of(picture)
    if (width, height) == size:
        return picture
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    if isinstance(picture, Image.Image):
        return picture.crop((left, top, left + size[0], top + size[1]))
    return picture[top : top + size[1], left : left + size[0]]
