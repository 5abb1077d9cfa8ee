"""How the transformer sees a picture: patches, padding, and three-axis RoPE."""

import torch
from torch import Tensor

PATCH = 2
TOKEN_MULTIPLE = 32


def padded(tokens: int) -> int:
    return tokens + -tokens % TOKEN_MULTIPLE


def patchify(latent: Tensor) -> Tensor:
    """[channels, height, width] to [tokens, 4 * channels], row by row; a patch is ordered (row, column, channel)."""
    channels, height, width = latent.shape
    patches = latent.reshape(channels, height // PATCH, PATCH, width // PATCH, PATCH).permute(1, 3, 2, 4, 0)
    return patches.reshape(-1, PATCH * PATCH * channels)


def unpatchify(patches: Tensor, rows: int, columns: int) -> Tensor:
    latent = patches.reshape(rows, columns, PATCH, PATCH, -1).permute(4, 0, 2, 1, 3)
    return latent.reshape(-1, rows * PATCH, columns * PATCH)


class Rope:
    """A position is (sequence, row, column), and each axis rotates its own share of a head's pairs."""

    def __init__(self, axes: tuple[int, ...], lengths: tuple[int, ...], theta: float, device: torch.device) -> None:
        self.tables = []
        for dim, length in zip(axes, lengths, strict=True):
            frequencies = 1 / theta ** (torch.arange(0, dim, 2, dtype=torch.float64, device="cpu") / dim)
            angles = (torch.arange(length, device="cpu")[:, None] * frequencies).float()
            self.tables.append(torch.stack([angles.cos(), angles.sin()], dim=-1).to(device))

    def __call__(self, caption_tokens: int, rows: int = 0, columns: int = 0) -> Tensor:
        """[tokens, head_dim / 2, 2], cos and sin: for the padded image, then for the caption, which comes padded."""
        sequence, down, across = self.tables
        image = [sequence[caption_tokens + 1], down[:rows, None], across[:columns]]
        pads = [sequence[0], down[0], across[0]]
        caption = [sequence[1 : caption_tokens + 1], down[0], across[0]]
        runs = [(image, (rows, columns)), (pads, (-(rows * columns) % TOKEN_MULTIPLE,)), (caption, (caption_tokens,))]
        joined = [torch.cat([axis.expand(*shape, -1, -1) for axis in axes], dim=-2) for axes, shape in runs]
        return torch.cat([run.flatten(0, -3) for run in joined])
