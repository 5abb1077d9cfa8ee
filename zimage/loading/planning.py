"""Which layers stay on the device. It is arithmetic on sizes, so it is the same with no device at hand."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.devices import GIB, dtype_name
from zimage.errors import NotEnoughMemoryError
from zimage.loading.builder import Build, Builder
from zimage.loading.memory import Memory
from zimage.model.positions import PATCH
from zimage.ops import activation_dtype

SLOTS = 2
LONG_CAPTION = 512
# What the allocator loses between blocks, and the libraries' workspaces.
SLACK = 1.25
# On a CPU, reading a larger text encoder for each prompt costs nothing beside the steps.
CPU_TEXT_BYTES = GIB
MOST_KEPT_FOR_DECODING = 2 * GIB


@dataclass(frozen=True)
class Footprint:
    fixed: int
    layers: dict[str, int]

    @property
    def total(self) -> int:
        return self.fixed + sum(self.layers.values())

    @property
    def largest_layer(self) -> int:
        return max(self.layers.values(), default=0)


def footprint(part: Part, dtype: torch.dtype, quant: str | None = None) -> Footprint:
    layers, meta = {}, torch.device("meta")

    def count(builder: Builder, name: str, build: Build) -> Any:
        layer = build(builder.into(memory := Memory(meta), None))
        layers[name] = memory.used
        return layer

    Builder(part, quant, fixed := Memory(meta), place=count).network(dtype)
    return Footprint(fixed.used, layers)


@dataclass(frozen=True)
class Plan:
    text_encoder: Footprint
    transformer: Footprint
    vae: Footprint
    room: float
    away: tuple[frozenset[str], frozenset[str]] = (frozenset(), frozenset())
    """The text encoder's and the transformer's layers that do not stay on the device."""
    pinned: bool = False
    """The transformer's wait in main memory. Otherwise, like the text encoder's, they are read from their file."""
    pixels: int = field(default=0, compare=False)
    """Of the largest picture that it is for."""

    @property
    def resident_bytes(self) -> int:
        sizes = (self.text_encoder.layers, self.transformer.layers)
        away = sum(layers[name] for layers, names in zip(sizes, self.away, strict=True) for name in names)
        slots = SLOTS * self.transformer.largest_layer * self.pinned
        return self.text_encoder.total + self.transformer.total + self.vae.total - away + slots

    @property
    def spare_bytes(self) -> float:
        return self.room - self.resident_bytes

    def __str__(self) -> str:
        text, blocks = self.away
        choices = ["the text encoder is read from its file for each new prompt"] * bool(text)
        if blocks:
            origin = "main memory" if self.pinned else "their file"
            choices.append(f"{len(blocks)} of {len(self.transformer.layers)} blocks are streamed from {origin}")
        summary = f"{self.resident_bytes / GIB:.2f} GiB of weights in {self.room / GIB:.1f} GiB"
        return f"{summary}: {', and '.join(choices) or 'everything is resident'}"


def sampling_bytes(checkpoint: Checkpoint, pixels: int, dtype: torch.dtype) -> int:
    """A block's activations where no product is fused, and its largest matrix, expanded."""
    config, size = checkpoint.transformer.config, activation_dtype(dtype).itemsize
    tokens = pixels // (PATCH * checkpoint.vae.config.zoom) ** 2 + LONG_CAPTION
    values = tokens * (6 * config.dim + 3 * config.ffn_dim) + 2 * config.ffn_dim * config.dim
    return int(SLACK * size * values)


def decoding_bytes(checkpoint: Checkpoint, pixels: int, dtype: torch.dtype) -> int:
    """To decode at once: the last level's input, that normalised, and its first product."""
    widths = checkpoint.vae.config.widths
    return int(SLACK * pixels * (2 * widths[-2:][0] + widths[-1]) * activation_dtype(dtype).itemsize)


def make_plan(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    quant: str | None,
    pixels: int,
    device: torch.device,
    room: float,
    host_room: float,
) -> Plan:
    plan = _fit(checkpoint, dtype, quant, pixels, device, room, host_room)
    # Strips spare the device, but their pictures still lie in main memory, where running out would kill the process.
    needed = decoding_bytes(checkpoint, pixels, dtype) / SLACK
    if needed > max(plan.spare_bytes, host_room - plan.resident_bytes * (device.type != "cuda")):
        raise NotEnoughMemoryError(
            f"decoding {pixels / 2**20:.2g} megapixels needs {needed / GIB:.1f} GiB beside the weights, and main "
            f"memory has {host_room / GIB:.1f} GiB in all; try a smaller size"
        )
    return plan


@functools.lru_cache(maxsize=4)
def footprints(checkpoint: Checkpoint, dtype: torch.dtype, quant: str | None) -> tuple[Footprint, Footprint, Footprint]:
    text_encoder, transformer, vae = checkpoint.parts
    dit = footprint(transformer, dtype, quant)
    if checkpoint.control:  # Its blocks are planned with the transformer's.
        control = footprint(checkpoint.control, dtype, quant)
        dit = Footprint(dit.fixed + control.fixed, dit.layers | control.layers)
    return footprint(text_encoder, dtype), dit, footprint(vae, dtype)


def _fit(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    quant: str | None,
    pixels: int,
    device: torch.device,
    room: float,
    host_room: float,
) -> Plan:
    text, dit, vae = footprints(checkpoint, dtype, quant)
    sampling, decoding = sampling_bytes(checkpoint, pixels, dtype), decoding_bytes(checkpoint, pixels, dtype)
    without_text = room - text.fixed - dit.total - vae.total
    with_text = without_text - sum(text.layers.values())
    too_dear = device.type == "cpu" and text.total > CPU_TEXT_BYTES
    # The text encoder goes first, and also makes way for a decoding that would then need no strips.
    if with_text >= sampling and not with_text < decoding <= without_text and not too_dear:
        return Plan(text, dit, vae, room, pixels=pixels)
    working = max(sampling, 2 * text.largest_layer)
    if without_text >= working:
        return Plan(text, dit, vae, room, (frozenset(text.layers), frozenset()), pixels=pixels)

    for_blocks = room - text.fixed - dit.fixed - vae.total - SLOTS * dit.largest_layer
    if for_blocks < working:
        raise NotEnoughMemoryError(
            f"the model in {dtype_name(dtype)} with a picture of {pixels / 2**20:.2g} megapixels needs "
            f"{(room - for_blocks + working) / GIB:.2f} GiB, but {device} has {room / GIB:.2f} GiB for it; "
            "try a smaller size or --quant int8, or free some memory"
        )
    for_blocks -= max(working, min(decoding, MOST_KEPT_FOR_DECODING))
    # Blocks that run once a prompt go first. Those that stay lie evenly between the rest, whose copies they hide.
    each_step = [name for name in dit.layers if not name.startswith("context_refiner")]
    count = max(0, min(int(for_blocks // dit.largest_layer), len(each_step)))
    away = frozenset(dit.layers) - {each_step[index * len(each_step) // count] for index in range(count)}
    pinned = device.type == "cuda" and sum(dit.layers[name] for name in away) < 0.8 * host_room
    return Plan(text, dit, vae, room, (frozenset(text.layers), away), pinned, pixels)
