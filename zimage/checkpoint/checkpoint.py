"""A whole model, put together from a hub folder and any single files that replace its parts."""

import functools
import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zimage.checkpoint.fingerprint import fingerprint
from zimage.checkpoint.part import Listing, Part, checked_part, list_folder, list_named, part_in_memory
from zimage.checkpoint.part_kinds import CONTROL_NET, TEXT_ENCODER, TRANSFORMER, VAE, VAE_ENCODER, PartKind
from zimage.checkpoint.sources import Folder, open_repository, read_json
from zimage.checkpoint.tokenizer.gguf_vocabulary import has_tokenizer
from zimage.checkpoint.tokenizer.tokenizer import Tokenizer, WordTokenizer, find_tokenizer
from zimage.checkpoint.variants import find_variant
from zimage.errors import CheckpointError, InputError
from zimage.model.dit import DiTConfig
from zimage.model.positions import PATCH
from zimage.model.qwen import QwenConfig
from zimage.model.vae import VaeConfig
from zimage.request.model import DEFAULT_MODEL, DEFAULT_SIZE, VARIANTS, Defaults, ModelSpec

CHAT_TEMPLATE_BYTES = 64


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    tokenizer: Tokenizer | WordTokenizer
    text_encoder: Part
    transformer: Part
    vae: Part
    variant: str = "turbo"
    defaults: Defaults = VARIANTS["turbo"]
    default_variant: str = "turbo"
    """What the variant is when none is asked for."""
    variant_is_assumed: bool = False
    default_size: int = DEFAULT_SIZE
    control: Part | None = None
    names: dict[str, str] = field(default_factory=lambda: {"model": "random weights"})
    """A picture records these names of the model. None is a path."""

    def __post_init__(self) -> None:
        dit = self.transformer.config
        for part, what, has, needs in (
            (self.text_encoder, "a width of", self.text_encoder.config.dim, dit.text_dim),
            (self.vae, "latents of depth", self.vae.config.latent_channels, dit.latent_channels),
        ):
            if has != needs:
                raise CheckpointError(
                    f"the {part.kind.title} {part.origin} has {what} {has}, but the transformer needs {needs}; "
                    f"name the one that belongs to this model with `{part.kind.setting}`"
                )

    @property
    def parts(self) -> tuple[Part, Part, Part]:
        return self.text_encoder, self.transformer, self.vae

    @property
    def control_can_inpaint(self) -> bool:
        """From version 2 on, a ControlNet also reads a mask and the photo around it."""
        return self.control is not None and self.control.config.refining != "plain"

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """Hashes that identify the weights, under their keys in a picture's record."""
        return {"weights": fingerprint(self.parts)} | (
            {"control_weights": fingerprint([self.control])} if self.control else {}
        )

    @functools.cached_property
    def vae_encoder(self) -> Part:
        """Only edits need it, so a VAE without one still draws."""
        if self.vae.stored is None:
            return Part(VAE_ENCODER, self.vae.config, "")
        try:
            return checked_part(VAE_ENCODER, self.vae.tensors, self.vae.config, self.vae.origin)
        except CheckpointError as error:
            raise CheckpointError(f"{self.vae.origin} cannot encode a picture: {error}") from None

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        dit, zoom = self.transformer.config, self.vae.config.zoom
        patch = PATCH * zoom
        for name, size, positions in zip(("height", "width"), (height, width), dit.rope_lengths[1:], strict=True):
            if size % patch or size > patch * positions:
                raise InputError(
                    f"`{name}` {size} does not suit this model; use a multiple of {patch} up to {patch * positions}"
                )
        return dit.latent_channels, height // zoom, width // zoom

    def tokenize(self, prompt: str, setting: str = "prompt") -> list[int]:
        ids = self.tokenizer(prompt)
        self.check_caption_length(len(ids), setting)
        if max(ids) >= (known := self.text_encoder.config.vocabulary):
            raise CheckpointError(
                f"the tokenizer gave token {max(ids)}, but the text encoder has only {known}; "
                "name its own with `tokenizer`"
            )
        return ids

    def check_prompt(self, prompt: str, setting: str) -> None:
        """A token has at least one byte, so a short prompt passes without the tokenizer, which is slow to read."""
        most_tokens = len(unicodedata.normalize("NFC", prompt).encode()) + CHAT_TEMPLATE_BYTES
        if most_tokens > self.transformer.config.max_caption_tokens:
            self.tokenize(prompt, setting)

    def check_caption_length(self, tokens: int, setting: str = "prompt") -> None:
        if tokens > (limit := self.transformer.config.max_caption_tokens):
            raise InputError(f"`{setting}` has {tokens} tokens, but the model's positions end at {limit}; shorten it")


def open_checkpoint(spec: ModelSpec) -> Checkpoint:
    """Finds and checks every file, and downloads those that are missing. No weights are read."""
    model = spec.model or DEFAULT_MODEL
    kinds = (TEXT_ENCODER, TRANSFORMER, VAE)
    source = open_repository(model, **spec.hub_options)
    named = {kind: path for kind in (*kinds, CONTROL_NET) if (path := getattr(spec, kind.setting))}
    # What is local comes first: a fault in it should not wait for a download.
    control = list_named(CONTROL_NET, spec.control_net) if spec.control_net else None
    parts = {kind: list_named(kind, named[kind]).open() for kind in kinds if kind in named}
    parts |= {kind: _live_part(kind, spec.modules[kind.setting]) for kind in kinds if kind.setting in spec.modules}
    tokenizer = _local_tokenizer(spec.tokenizer, parts.get(TEXT_ENCODER))
    listings = [list_folder(kind, source, kind.folder) for kind in kinds if kind not in parts]
    tokenizer = tokenizer or Tokenizer(find_tokenizer(source, "tokenizer"))
    # A scheduler that cannot be followed is refused before the download.
    found, shift = find_variant(spec, source, parts.get(TRANSFORMER))
    source.all([name for listing in listings for name in listing.files])
    parts |= {listing.kind: listing.open() for listing in listings}
    if parts[TRANSFORMER].config.is_twinflow:  # Its authors' sampler ignores the folder's scheduler.
        found, shift = "twinflow", None
    default_variant = found or "turbo"
    variant = spec.variant or default_variant
    defaults = VARIANTS[variant]._replace(shift=float(shift)) if shift and variant == found else VARIANTS[variant]
    index = read_json(source.first("model_index.json")) if isinstance(source, Folder) else {}
    names = {"model": source.path.resolve().name if isinstance(source, Folder) else str(model)}
    return Checkpoint(
        name=str(spec.diffusion_model or model),
        tokenizer=tokenizer,
        text_encoder=parts[TEXT_ENCODER],
        transformer=parts[TRANSFORMER],
        vae=parts[VAE],
        variant=variant,
        defaults=defaults,
        default_variant=default_variant,
        variant_is_assumed=not (spec.variant or found),
        default_size=index.get("_default_size", DEFAULT_SIZE),
        control=_open_control(control, parts[TRANSFORMER]) if control else None,
        names=names | {kind.setting: path.absolute().name for kind, path in named.items()},
    )


def _live_part(kind: PartKind, module: Any) -> Part:
    config = module.config.to_dict() if hasattr(module.config, "to_dict") else dict(module.config)
    try:
        return part_in_memory(kind, module.state_dict(), config)
    except CheckpointError as error:
        raise CheckpointError(f"{error}. To keep diffusers' own pipeline, give it to zimage.accelerate") from None


def with_control_net(checkpoint: Checkpoint, path: Path | None) -> Checkpoint:
    names = {key: name for key, name in checkpoint.names.items() if key != CONTROL_NET.setting}
    if path is None:
        return replace(checkpoint, control=None, names=names)
    control = _open_control(list_named(CONTROL_NET, path), checkpoint.transformer)
    return replace(checkpoint, control=control, names=names | {CONTROL_NET.setting: path.absolute().name})


def _open_control(listing: Listing, transformer: Part) -> Part:
    return replace(listing, settings=listing.settings | {"transformer": transformer.config}).open()


def open_transformer(spec: ModelSpec) -> Part:
    if spec.diffusion_model:
        return list_named(TRANSFORMER, spec.diffusion_model).open()
    return list_folder(TRANSFORMER, open_repository(spec.model or DEFAULT_MODEL), TRANSFORMER.folder).open()


def variant_of(spec: ModelSpec, transformer: Part) -> str | None:
    source = open_repository(spec.model or DEFAULT_MODEL)
    if transformer.config.is_twinflow:
        return spec.variant or "twinflow"
    return spec.variant or find_variant(spec, source, transformer if spec.diffusion_model else None)[0]


def random_checkpoint() -> Checkpoint:
    """Returns the published sizes with random weights, for timing."""
    parts = Part(TEXT_ENCODER, QwenConfig(), ""), Part(TRANSFORMER, DiTConfig(), ""), Part(VAE, VaeConfig(), "")
    return Checkpoint("random weights", WordTokenizer(), *parts)


def _local_tokenizer(named: Path | None, text_encoder: Part | None) -> Tokenizer | None:
    if named and named.is_file():
        return Tokenizer(named)
    if named:
        return Tokenizer(find_tokenizer(Folder(named), "tokenizer" if (named / "tokenizer").is_dir() else ""))
    if text_encoder and has_tokenizer(text_encoder.metadata):
        return Tokenizer(Path(text_encoder.origin), text_encoder.metadata)
    return None
