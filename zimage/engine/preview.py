"""A latent's colours for the VAE's work on 256x256 pixels: a linear map, fitted to the picture of a shrunk copy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.engine.placement import Residence

SHRUNK_SIDE = 32
# Keeps the map tame on the detail that shrinking took away.
RIDGE = 1e-2


def preview(residence: Residence, latent: Tensor) -> Tensor:
    """[channels, height, width] to [height, width, 3], from 0 to 1."""
    latent = latent.float().cpu()
    shrunk = F.adaptive_avg_pool2d(latent, [min(side, SHRUNK_SIDE) for side in latent.shape[1:]])  # type: ignore[arg-type]
    picture = residence.decode(shrunk.to(residence.device)).cpu().permute(2, 0, 1)
    x, y = shrunk.flatten(1).T, F.avg_pool2d(picture, residence.checkpoint.vae.config.zoom).flatten(1).T
    centred = x - x.mean(0)
    colours = torch.linalg.solve(
        centred.T @ centred + RIDGE * len(x) * torch.eye(x.shape[1], device="cpu"), centred.T @ y
    )
    return ((latent.permute(1, 2, 0) - x.mean(0)) @ colours + y.mean(0)).clamp_(0, 1)
