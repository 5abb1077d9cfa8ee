"""A whole model, put together from a hub folder and any single files that replace its parts."""

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zimage.checkpoint.containers import llama_cpp
from zimage.checkpoint.kinds import CONTROL_NET, TEXT_ENCODER, TRANSFORMER, VAE, VAE_ENCODER
from zimage.checkpoint.part import Part, checked, list_folder, list_named
from zimage.checkpoint.sources import Folder, Source, open_source, read_json
from zimage.checkpoint.tokenizer.tokenizer import Tokenizer, WordTokenizer, find_tokenizer
from zimage.errors import CheckpointError, InputError
from zimage.model.dit import DiTConfig
from zimage.model.positions import PATCH
from zimage.model.qwen import QwenConfig
from zimage.model.vae import VaeConfig
from zimage.request.request import BASE_MODEL, DEFAULT_MODEL, DEFAULT_SIZE, VARIANTS, Recipe, check_variant

OTHER_SCHEDULES = (
    "use_dynamic_shifting",
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "invert_sigmas",
    "shift_terminal",
    "stochastic_sampling",
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    tokenizer: Tokenizer | WordTokenizer
    text_encoder: Part
    transformer: Part
    vae: Part
    variant: str = "turbo"
    recipe: Recipe = VARIANTS["turbo"]
    default_size: int = DEFAULT_SIZE
    control: Part | None = None
    names: dict[str, str] = field(default_factory=lambda: {"model": "random weights"})
    """What a picture records of the model: no folder's path."""

    def __post_init__(self) -> None:
        dit = self.transformer.config
        for part, what, has, needs in (
            (self.text_encoder, "a width of", self.text_encoder.config.dim, dit.text_dim),
            (self.vae, "latents of depth", self.vae.config.latent_channels, dit.latent_channels),
        ):
            if has != needs:
                raise CheckpointError(
                    f"the {part.kind.title} {part.origin} has {what} {has}, but the transformer needs {needs}; "
                    f"name the one that belongs to this model with {part.kind.flag}"
                )

    @property
    def parts(self) -> tuple[Part, Part, Part]:
        return self.text_encoder, self.transformer, self.vae

    @functools.cached_property
    def vae_encoder(self) -> Part:
        """Only edits need it, so a VAE without one still draws."""
        if self.vae.stored is None:
            return Part(VAE_ENCODER, self.vae.config, "")
        try:
            return checked(VAE_ENCODER, self.vae.tensors, self.vae.config, self.vae.origin)
        except CheckpointError as error:
            raise CheckpointError(f"{self.vae.origin} cannot encode a picture: {error}") from None

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        dit, zoom = self.transformer.config, self.vae.config.zoom
        patch = PATCH * zoom
        for name, size, positions in zip(("height", "width"), (height, width), dit.rope_lengths[1:], strict=True):
            if size % patch or size > patch * positions:
                raise InputError(
                    f"{name} {size} does not suit this model; use a multiple of {patch} up to {patch * positions}"
                )
        return dit.latent_channels, height // zoom, width // zoom

    def check_caption_length(self, tokens: int) -> None:
        if tokens > (most := self.transformer.config.most_caption_tokens):
            raise InputError(f"the prompt has {tokens} tokens, but the model's positions end at {most}; shorten it")


def open_checkpoint(
    model: str | Path = DEFAULT_MODEL,
    diffusion_model: str | Path | None = None,
    llm: str | Path | None = None,
    vae: str | Path | None = None,
    tokenizer: str | Path | None = None,
    control_net: str | Path | None = None,
    variant: str | None = None,
    **hub_options: Any,
) -> Checkpoint:
    """Finds and checks every file, and downloads those that are missing. No weights are read."""
    check_variant(variant)
    source, kinds = open_source(model, **hub_options), (TEXT_ENCODER, TRANSFORMER, VAE)
    control = None if control_net is None else list_named(CONTROL_NET, Path(control_net).expanduser())
    # What is local comes first: a fault in it should not wait for a download.
    named = zip(kinds, (llm, diffusion_model, vae), strict=True)
    parts = {kind: list_named(kind, Path(path).expanduser()).open() for kind, path in named if path is not None}
    vocabulary = None if tokenizer is None else Tokenizer(_named_tokenizer(Path(tokenizer).expanduser()))
    if not vocabulary and (encoder := parts.get(TEXT_ENCODER)) and llama_cpp.has_tokenizer(encoder.metadata):
        vocabulary = Tokenizer(Path(encoder.origin), encoder.metadata)
    listings = [list_folder(kind, source, kind.folder) for kind in kinds if kind not in parts]
    vocabulary = vocabulary or Tokenizer(find_tokenizer(source, "tokenizer"))
    shift = None if diffusion_model is not None and model == DEFAULT_MODEL else _shift(source)
    # The base model's folder differs from Turbo's only in its weights and its shift.
    found = "base" if str(model).lower() == BASE_MODEL.lower() or shift == VARIANTS["base"].shift else "turbo"
    recipe = VARIANTS[variant or found]
    recipe = recipe._replace(shift=shift) if shift and variant in (None, found) else recipe
    source.all([name for listing in listings for name in listing.files])
    parts |= {listing.kind: listing.open() for listing in listings}
    index = read_json(source.first("model_index.json")) if isinstance(source, Folder) else {}
    files = {"diffusion_model": diffusion_model, "llm": llm, "vae": vae, "control_net": control_net}
    return Checkpoint(
        str(model if diffusion_model is None else diffusion_model),
        vocabulary,
        parts[TEXT_ENCODER],
        parts[TRANSFORMER],
        parts[VAE],
        variant or found,
        recipe,
        index.get("_default_size", DEFAULT_SIZE),
        replace(control, settings=control.settings | {"transformer": parts[TRANSFORMER].config}).open()
        if control
        else None,
        {"model": source.path.resolve().name if isinstance(source, Folder) else str(model)}
        | {key: Path(path).absolute().name for key, path in files.items() if path is not None},
    )


def open_transformer(model: str | Path, diffusion_model: Path | None) -> Part:
    if diffusion_model is not None:
        return list_named(TRANSFORMER, diffusion_model.expanduser()).open()
    return list_folder(TRANSFORMER, open_source(model), TRANSFORMER.folder).open()


def random_checkpoint() -> Checkpoint:
    """The published sizes with random weights, for timing."""
    parts = Part(TEXT_ENCODER, QwenConfig(), ""), Part(TRANSFORMER, DiTConfig(), ""), Part(VAE, VaeConfig(), "")
    return Checkpoint("random weights", WordTokenizer(), *parts)


def _named_tokenizer(path: Path) -> Path:
    if path.is_file():
        return path
    return find_tokenizer(Folder(path), "tokenizer" if (path / "tokenizer").is_dir() else "")


def _shift(source: Source) -> float | None:
    path = source.first("scheduler/scheduler_config.json")
    settings = read_json(path)
    for key in filter(settings.get, OTHER_SCHEDULES):
        raise CheckpointError(f"{path} sets {key}, but only a fixed shift is supported; use the model's own scheduler")
    shift = settings.get("shift")
    if shift is not None and (not isinstance(shift, int | float) or not shift > 0):
        raise CheckpointError(f"{path} has a shift of {shift!r}, but it must be a number above 0; Turbo's is 3")
    return shift
