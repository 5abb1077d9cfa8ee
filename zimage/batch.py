"""The arguments and results of diffusers' batched call, to and from single pictures."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from zimage.errors import InputError

OUTPUT_TYPES = ("pil", "np", "pt", "latent")
Text = str | Tensor
Prompts = str | Sequence[str] | None


@dataclass(frozen=True)
class Output:
    images: Any
    """A list of PIL pictures, or one array or tensor for another `output_type`."""


def texts(prompts: Prompts, embeds: Sequence[Tensor] | None = None) -> list[Any]:
    """As in diffusers, embeddings win over prompts."""
    if embeds is not None:
        return list(embeds)
    return list(prompts) if isinstance(prompts, list | tuple) else [] if prompts is None else [prompts]


def pair_up(positives: list[Text], negatives: list[Text], repeats: int = 1) -> list[tuple[Text, Text]]:
    """Each picture's prompt and negative prompt."""
    if not positives:
        raise InputError("there is no prompt; give `prompt` or `prompt_embeds`")
    if len(negatives) <= 1:
        negatives = (negatives or [""]) * len(positives)
    if len(negatives) != len(positives):
        raise InputError(f"there are {len(negatives)} negative prompts for {len(positives)}; give one, or one for each")
    return [pair for pair in zip(positives, negatives, strict=True) for _ in range(repeats)]


def to_pil(picture: Tensor) -> Image.Image:
    """picture: [height, width, 3] from 0 to 1. It is rounded on its device, so only bytes cross to the host."""
    return Image.fromarray(picture.mul(255).round_().to(torch.uint8).cpu().numpy())


def check_output_type(output_type: str) -> None:
    if output_type not in OUTPUT_TYPES:
        raise InputError(f"output_type {output_type!r} is not known; try one of {', '.join(OUTPUT_TYPES)}")


def gather(pictures: Iterable[Tensor], output_type: str, device: torch.device) -> Any:
    if output_type == "pil":
        return [to_pil(picture) for picture in pictures]
    if output_type == "np":
        return torch.stack([picture.cpu() for picture in pictures]).numpy()
    stacked = torch.stack([picture.to(device) for picture in pictures])
    return stacked.permute(0, 3, 1, 2) if output_type == "pt" else stacked
