"""Between PIL pictures and tensors."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from zimage.errors import NotFiniteError


def to_tensor(image: Image.Image) -> Tensor:
    """Returns [height, width, 3], or [height, width] for a grey picture, from 0 to 1."""
    return torch.from_numpy(np.asarray(image, np.float32) / 255)


def to_pil(picture: Tensor | Image.Image) -> Image.Image:
    """A tensor is rounded on its device, so only bytes cross to the host."""
    if isinstance(picture, Image.Image):
        return picture
    return Image.fromarray(picture.mul(255).round_().to(torch.uint8).cpu().numpy())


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


def middle_of(picture: Tensor | Image.Image, size: tuple[int, int]) -> Tensor | Image.Image:
    width, height = picture.size if isinstance(picture, Image.Image) else picture.shape[1::-1]
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    if isinstance(picture, Image.Image):
        return picture.crop((left, top, left + size[0], top + size[1]))
    return picture[top : top + size[1], left : left + size[0]]
