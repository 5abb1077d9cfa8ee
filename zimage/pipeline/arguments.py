"""From the arguments of diffusers' batched call to single pictures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zimage.engine import Engine, Overrides, StartNoise
from zimage.errors import InputError
from zimage.pictures.metadata import IMAGE_SETTINGS
from zimage.pictures.reading import from_python
from zimage.request.folders import NamedFiles
from zimage.request.lora_tags import with_lora_files
from zimage.request.request import Request
from zimage.request.resolved import Resolved
from zimage.request.seeds import NO_SEED
from zimage.sampling.noise import draw_noise, seed_of, seeded

Text = str | Tensor
Prompts = str | Sequence[str] | None
Generators = torch.Generator | Sequence[torch.Generator] | None
# The pipeline has its own ways to give the others.
KEYWORDS = {each.argument: name for name, each in Request.settings().items() if name not in ("seed", "loras")}


class Call(NamedTuple):
    request: Resolved
    overrides: Overrides


def settings_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(arguments.keys() - KEYWORDS.keys()):
        raise TypeError(f"the pipeline got an unexpected keyword argument {unknown[0]!r}")
    settings = {KEYWORDS[name]: value for name, value in arguments.items() if value is not None}
    if "mask_padding" in settings:  # In diffusers, giving a padding is what asks for an only-masked edit.
        settings.setdefault("only_masked", True)
    return settings


def lora_scale(joint_attention_kwargs: Mapping[str, float] | None) -> float:
    given = joint_attention_kwargs or {}
    if unknown := sorted(given.keys() - {"scale"}):
        raise InputError(f"joint_attention_kwargs has {unknown[0]!r}, but only the LoRAs' scale is understood")
    return given.get("scale", 1)


def check_lengths(engine: Engine, prompts: Iterable[Text], limit: int | None) -> None:
    """diffusers would cut a longer prompt, and say nothing."""
    if not limit:
        return
    for prompt in prompts:
        if isinstance(prompt, str) and (tokens := engine.count_tokens(prompt)) > limit:
            raise InputError(f"a prompt has {tokens} tokens; shorten it, or leave out max_sequence_length={limit}")


def texts(prompts: Prompts, embeds: Sequence[Tensor] | None = None) -> list[Any]:
    """As in diffusers, embeddings win over prompts."""
    if embeds is not None:
        return list(embeds)
    if isinstance(prompts, list | tuple):
        return list(prompts)
    return [] if prompts is None else [prompts]


def pair_up(positives: list[Any], negatives: list[Any]) -> list[tuple[Any, Any]]:
    """Returns each prompt with its negative prompt."""
    if not positives:
        raise InputError("there is no prompt; give prompt or prompt_embeds")
    return list(zip(positives, _one_for_each(negatives or [""], len(positives), "negative prompts"), strict=True))


def _one_for_each(given: list[Any], count: int, what: str) -> list[Any]:
    if len(given) not in (1, count):
        raise InputError(f"there are {len(given)} {what} for {count}; give one, or one for each")
    return given * (count // len(given))


def pictures_of(engine: Engine, pairs: list[tuple[Text, Text]], settings: dict[str, Any]) -> list[Call]:
    """Returns a picture for each prompt. All have the first one's size."""
    images = {}
    for name in settings.keys() & IMAGE_SETTINGS:
        several = isinstance(settings[name], list | tuple) or getattr(settings[name], "ndim", 0) == 4
        given = [from_python(name, source) for source in (settings[name] if several else [settings[name]])]
        images[name] = _one_for_each(given, len(pairs), f"pictures in `{name}`")
    lora_folder = NamedFiles.within(engine.description.spec.models_dir, "loras")
    pictures: list[Call] = []
    for index, pair in enumerate(pairs):
        own = settings | {name: each[index] for name, each in images.items()}
        embeds: dict[str, Any] = {}
        for name, text in zip(("prompt", "negative_prompt"), pair, strict=True):
            if isinstance(text, Tensor):
                engine.check_embeds(text)
                embeds[f"{name}_embeds"] = text
            else:
                own[name] = text
        if pictures:
            own["width"], own["height"] = pictures[0].request.width, pictures[0].request.height
        request = with_lora_files(Request(**own), lora_folder)
        pictures.append(Call(engine.prepare(request, whole_steps=True), Overrides(**embeds)))
    return pictures


def _fresh_generators(count: int) -> list[torch.Generator]:
    """Their seeds come from torch's own generator. Straight after `torch.manual_seed`, the first has that very seed."""
    own = seed_of(torch.default_generator)
    seeds = torch.randint(1 << 32, [count], device="cpu").tolist()
    if own != NO_SEED:
        seeds[0] = own
    return [seeded(seed) for seed in seeds]


def with_noise(engine: Engine, pictures: list[Call], generator: Generators, latents: Tensor | None) -> list[Call]:
    """Draws the random numbers in diffusers' order: for any photos, and then for all the pictures."""
    first = pictures[0].request
    count = len(pictures)
    device = engine.description.device
    shape = engine.latent_shape(*first.passes[0].size)
    if generator is None and latents is None:
        generator = _fresh_generators(count)
    given = list(generator) if isinstance(generator, Sequence) else [generator]
    generators = _one_for_each(given, count, "generators")
    # A seed repeats a picture only if the picture has a generator to itself.
    is_repeatable = latents is None and len(set(generators)) == count
    seeds = [seed_of(each) if is_repeatable else NO_SEED for each in generators]

    def draw(draws: int) -> Tensor:
        if draws == len(given):
            return torch.stack([draw_noise(shape, each, device) for each in given])
        return draw_noise((draws, *shape), given[0], device)

    posteriors = None
    if latents is None:
        if first.passes[0].from_picture and not first.passes[0].from_mean:
            photos = len({id(picture.request.init_image) for picture in pictures})
            posteriors = draw(photos if len(set(generators)) == 1 else count)
        latents = draw(count)
    elif latents.shape != (count, *shape):
        raise InputError(f"latents are {list(latents.shape)}; this size and count need {[count, *shape]}")
    elif first.mask:
        raise InputError("a masked edit starts from its photo, so it cannot take latents; give a generator instead")

    result = []
    for index, (request, overrides) in enumerate(pictures):
        posterior = None if posteriors is None else posteriors[index * len(posteriors) // count]
        noise = StartNoise(latents[index].to(device, torch.float32), posterior)
        overrides = replace(overrides, noise=noise, generator=generators[index])
        result.append(Call(replace(request, seed=seeds[index]), overrides))
    return result
