"""Between pictures and tensors: a photo in, a mask's two uses, and pixels out."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from zimage.pictures.reading import LANCZOS

FEATHER = 8


def to_tensor(image: Image.Image) -> Tensor:
    """[height, width, 3], or [height, width] for a grey picture, from 0 to 1."""
    return torch.from_numpy(np.asarray(image, np.float32) / 255)


def to_pil(picture: Tensor | Image.Image) -> Image.Image:
    """It is rounded on its device, so only bytes cross to the host."""
    if isinstance(picture, Image.Image):
        return picture
    return Image.fromarray(picture.mul(255).round_().to(torch.uint8).cpu().numpy())


def binary_mask(mask: Image.Image) -> Tensor:
    return (to_tensor(mask) >= 0.5).float()


def pasted(drawn: Tensor, photo: Image.Image, mask: Tensor) -> Tensor | Image.Image:
    """The photo with `drawn` inside the mask, fading out over 2 * FEATHER of the mask's pixels beyond it."""
    weight, side = mask.to(drawn.device)[None], 2 * FEATHER + 1
    windows = ((side, 1), (FEATHER, 0)), ((1, side), (0, FEATHER))
    for window, padding in windows:
        weight = F.max_pool2d(weight, window, 1, padding)
    for window, padding in windows:
        weight = F.avg_pool2d(weight, window, 1, padding, count_include_pad=False)
    if drawn.shape[:2] == (photo.height, photo.width):
        return torch.lerp(to_tensor(photo).to(drawn.device), drawn, weight[0, ..., None])
    # A photo may have 50 megapixels, so at its own size the work is done in bytes.
    alpha = to_pil(weight[0]).resize(photo.size, Image.Resampling.BILINEAR)
    return Image.composite(to_pil(drawn).resize(photo.size, LANCZOS), photo, alpha)
