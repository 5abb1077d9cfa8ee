"""The arguments and results of diffusers' batched call, to and from single pictures."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from zimage.engine.editing import to_pil, to_tensor
from zimage.engine.generate import Watcher
from zimage.errors import InputError
from zimage.pictures import saving
from zimage.pictures.reading import Photos, open_mask, open_photo
from zimage.pictures.sheets import grid
from zimage.request.request import LARGEST_SEED
from zimage.sampling.schedules import Generators, seed_of

OUTPUT_TYPES = ("pil", "np", "pt", "latent")
CALLBACK_TENSORS = ("latents", "denoised")
SHOWN_PIXELS = 2048
Text = str | Tensor
Prompts = str | Sequence[str] | None


@dataclass(frozen=True)
class Output:
    images: Any
    """A list of PIL pictures, or one array or tensor for another `output_type`."""

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows."""
        if not isinstance(self.images, list):
            return None
        return saving.encode(self.images[0] if len(self.images) == 1 else grid(self.images, SHOWN_PIXELS), ".png")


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


def _each_of(given: Any, prompts: int, what: str) -> list[Any]:
    """One photo for all prompts, or one for each, as a list of either length."""
    several = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4
    photos = list(given) if several else [given]
    if len(photos) not in (1, prompts):
        raise InputError(f"`{what}` has {len(photos)} pictures for {prompts} prompts; give one, or one for each")
    return photos


def photos(image: Any, mask: Any, control: Any, prompts: int) -> list[Photos]:
    given = (image, "image", open_photo), (mask, "mask_image", open_mask), (control, "control_image", open_photo)
    columns = [[read(each) for each in _each_of(source, prompts, name)] for source, name, read in given]
    return [Photos(*(column[index % len(column)] for column in columns)) for index in range(max(map(len, columns)))]


def each_generator(generator: Generators, count: int) -> list[torch.Generator | None]:
    generators = [generator] if generator is None or isinstance(generator, torch.Generator) else list(generator)
    if len(generators) not in (1, count):
        raise InputError(f"there are {len(generators)} generators for {count} pictures; give one, or one for each")
    return [*generators] * (count // len(generators))


def seeds(generator: Generators, count: int) -> list[int | None]:
    """Each picture's seed, where it has a new CPU generator to itself."""
    generators = each_generator(generator, count)
    found = [seed_of(one) if len(set(generators)) == count else None for one in generators]
    return [seed if seed is None or seed <= LARGEST_SEED else None for seed in found]


def watcher(
    pipe: object, callback: Callable[..., dict[str, Tensor] | None] | None, wanted: Sequence[str]
) -> Watcher | None:
    if unknown := sorted(set(wanted) - set(CALLBACK_TENSORS)):
        raise InputError(f"a callback cannot be given {unknown[0]}; it gets {' and '.join(CALLBACK_TENSORS)}")
    if callback is None:
        return None

    def watch(index: int, sigma: float, latent: Tensor, finished: Tensor) -> Tensor:
        tensors = {"latents": latent[None], "denoised": finished[None]}
        changed = (callback(pipe, index, torch.tensor(1000 * sigma), tensors) or tensors).get("latents", latent[None])
        if changed.shape != (1, *latent.shape):
            raise InputError(f"the callback returned latents of {list(changed.shape)}, not {[1, *latent.shape]}")
        return changed[0].to(latent)

    return watch


def check_output_type(output_type: str) -> None:
    if output_type not in OUTPUT_TYPES:
        raise InputError(f"output_type {output_type!r} is not known; try one of {', '.join(OUTPUT_TYPES)}")


def gather(pictures: Iterable[Tensor | Image.Image], output_type: str, device: torch.device) -> Any:
    if output_type == "pil":
        return [to_pil(picture) for picture in pictures]
    where = "cpu" if output_type == "np" else device
    tensors = [(picture if isinstance(picture, Tensor) else to_tensor(picture)).to(where) for picture in pictures]
    stacked = torch.stack(tensors)
    return stacked.numpy() if output_type == "np" else stacked.permute(0, 3, 1, 2) if output_type == "pt" else stacked
