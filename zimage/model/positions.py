"""How the transformer sees a picture: patches, padding, and three-axis RoPE."""

import torch
from torch import Tensor

PATCH = 2
TOKEN_MULTIPLE = 32


def padded(tokens: int) -> int:
    return tokens + -tokens % TOKEN_MULTIPLE


def patchify(latent: Tensor) -> Tensor:
    """Turns [channels, height, width] into [tokens, 4 * channels]. Within a patch the order is row, column, channel."""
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
        """Returns cos and sin as [tokens, head_dim / 2, 2], for the image, its pad tokens, and then the caption.

        `caption_tokens` includes the caption's own padding.
        """
        sequence, down, across = self.tables

        def tokens(shape: tuple[int, ...], *axes: Tensor) -> Tensor:
            return torch.cat([axis.expand(*shape, -1, -1) for axis in axes], dim=-2).flatten(0, -3)

        image = tokens((rows, columns), sequence[caption_tokens + 1], down[:rows, None], across[:columns])
        pads = tokens((padded(rows * columns) - rows * columns,), sequence[0], down[0], across[0])
        caption = tokens((caption_tokens,), sequence[1 : caption_tokens + 1], down[0], across[0])
        return torch.cat([image, pads, caption])

    def of_negative(self, tokens: int, caption_tokens: int) -> Tensor:
        """A negative caption ends where the caption does, just before the image. So a longer one starts below 1."""
        turns = self(tokens)
        sequence = self.tables[0]
        if tokens > caption_tokens:
            moved = turns[:, : sequence.shape[1]]
            below_zero = tokens - caption_tokens - 1
            moved[:below_zero] = sequence[1 : below_zero + 1].flip(0)
            moved[:below_zero, :, 1].neg_()  # The opposite angle has the same cosine.
            moved[below_zero:] = sequence[: caption_tokens + 1]
        return turns
