"""Which layers stay on the device. It is arithmetic on sizes, so it is the same with no device at hand."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.devices import GIB, dtype_name
from zimage.errors import NotEnoughMemoryError
from zimage.loading.builder import Build, Builder
from zimage.loading.memory import Memory
from zimage.model.dit import DiTConfig
from zimage.model.positions import PATCH
from zimage.model.precision import Precision

SLOTS = 2
LONG_CAPTION = 512
# What the allocator loses between blocks, and the libraries' workspaces.
SLACK = 1.25
# On a CPU, reading a larger text encoder for each prompt costs nothing beside the steps.
CPU_TEXT_BYTES = GIB
MAX_KEPT_FOR_DECODING = 2 * GIB
KEPT_FOR_GRAPHS = 2 * GIB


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


_footprints = WeakKeyDictionary[Part, dict[tuple[Precision, str | None], Footprint]]()


def footprint(part: Part, precision: Precision, quant: str | None = None) -> Footprint:
    known = _footprints.setdefault(part, {})
    if (precision, quant) not in known:
        known[precision, quant] = _measured(part, precision, quant)
    return known[precision, quant]


def _measured(part: Part, precision: Precision, quant: str | None) -> Footprint:
    """Builds the network from tensors that have no memory behind them, and counts their bytes."""
    layers = {}
    meta = torch.device("meta")

    def count(builder: Builder, name: str, build: Build) -> Any:
        layer = build(builder.into(memory := Memory(meta), None))
        layers[name] = memory.used
        return layer

    Builder(part, quant, fixed := Memory(meta), place=count).network(precision)
    return Footprint(fixed.used, layers)


@dataclass(frozen=True)
class BlockPlan:
    """Where the transformer's blocks are."""

    streamed: frozenset[str] = frozenset()
    pinned: bool = False
    """Whether the streamed blocks wait in main memory. Otherwise they are read from their file."""
    spare_bytes: float = 0
    """What the device has beside the weights."""
    idle_bytes: float = 0
    """The part of that which no picture needs. Once the LoRAs change, it holds the weights as they are without them."""


@dataclass(frozen=True)
class Plan:
    text_encoder: Footprint
    transformer: Footprint
    vae: Footprint
    room: float
    pixels: int
    """The size of the picture that it is for."""
    streamed_text_layers: frozenset[str] = frozenset()
    streamed_blocks: frozenset[str] = frozenset()
    pinned: bool = False
    working_bytes: float = 0
    """The most that a stage of the picture needs beside the weights."""

    @property
    def blocks(self) -> BlockPlan:
        idle = max(0, self.spare_bytes - self.working_bytes - KEPT_FOR_GRAPHS)
        return BlockPlan(self.streamed_blocks, self.pinned, self.spare_bytes, idle)

    @property
    def streams(self) -> bool:
        return bool(self.streamed_text_layers or self.streamed_blocks)

    @property
    def resident_bytes(self) -> int:
        streamed = sum(self.text_encoder.layers[name] for name in self.streamed_text_layers)
        streamed += sum(self.transformer.layers[name] for name in self.streamed_blocks)
        slots = SLOTS * self.transformer.largest_layer if self.pinned else 0
        return self.text_encoder.total + self.transformer.total + self.vae.total - streamed + slots

    @property
    def resident_block_bytes(self) -> int:
        return sum(size for name, size in self.transformer.layers.items() if name not in self.streamed_blocks)

    @property
    def spare_bytes(self) -> float:
        return self.room - self.resident_bytes

    def places_like(self, other: "Plan") -> bool:
        return (self.streamed_text_layers, self.streamed_blocks) == (other.streamed_text_layers, other.streamed_blocks)

    def __str__(self) -> str:
        choices = []
        if self.streamed_text_layers:
            choices.append("the text encoder is brought in for each new prompt")
        if self.streamed_blocks:
            share = f"{len(self.streamed_blocks)} of {len(self.transformer.layers)} blocks"
            choices.append(f"{share} are streamed from {'main memory' if self.pinned else 'their file'}")
        summary = f"{self.resident_bytes / GIB:.2f} GiB of weights in {self.room / GIB:.1f} GiB"
        return f"{summary}: {', and '.join(choices) or 'everything is resident'}"


def activation_bytes(config: DiTConfig, tokens: int, precision: Precision) -> int:
    """Returns a block's activations where no product is fused, and its largest matrix, expanded."""
    # Without its kernel, SwiGLU in FP16 takes its inputs in FP32.
    ffn_copies = 5 if precision.fused_fp16 else 3
    values = tokens * (6 * config.dim + ffn_copies * config.ffn_dim) + 2 * config.ffn_dim * config.dim
    return int(SLACK * precision.inner.itemsize * values)


def sampling_bytes(checkpoint: Checkpoint, pixels: int, precision: Precision) -> int:
    tokens = pixels // (PATCH * checkpoint.vae.config.zoom) ** 2 + LONG_CAPTION
    return activation_bytes(checkpoint.transformer.config, tokens, precision)


def decoding_bytes(checkpoint: Checkpoint, pixels: int, precision: Precision) -> int:
    """Returns what decoding needs with no strips: the last level's input, its norm, and its first product."""
    widths = checkpoint.vae.config.widths
    return int(SLACK * pixels * (2 * widths[-2:][0] + widths[-1]) * precision.inner.itemsize)


def make_plan(
    checkpoint: Checkpoint,
    precision: Precision,
    quant: str | None,
    pixels: int,
    device: torch.device,
    room: float,
    host_room: float,
    sampled_pixels: int = 0,
) -> Plan:
    """`pixels` are decoded at once. With tiles, the transformer sees only `sampled_pixels` of them at a time."""
    plan = _fit(checkpoint, precision, quant, pixels, device, room, host_room, sampled_pixels)
    # Strips spare the device, but their pictures still lie in main memory, where running out would kill the process.
    needed = decoding_bytes(checkpoint, pixels, precision) / SLACK
    host_spare = host_room if device.type == "cuda" else host_room - plan.resident_bytes
    if needed > max(plan.spare_bytes, host_spare):
        raise NotEnoughMemoryError(
            f"decoding {pixels / 2**20:.2g} megapixels needs {needed / GIB:.1f} GiB beside the weights, and main "
            f"memory has {host_room / GIB:.1f} GiB in all; try a smaller size"
        )
    return plan


def footprints(
    checkpoint: Checkpoint, precision: Precision, quant: str | None
) -> tuple[Footprint, Footprint, Footprint]:
    text_encoder, transformer, vae = checkpoint.parts
    dit = footprint(transformer, precision, quant)
    if checkpoint.control:  # Its blocks are planned with the transformer's.
        control = footprint(checkpoint.control, precision, quant)
        dit = Footprint(dit.fixed + control.fixed, dit.layers | control.layers)
    return footprint(text_encoder, precision), dit, footprint(vae, precision)


def _fit(
    checkpoint: Checkpoint,
    precision: Precision,
    quant: str | None,
    pixels: int,
    device: torch.device,
    room: float,
    host_room: float,
    sampled_pixels: int = 0,
) -> Plan:
    text, dit, vae = footprints(checkpoint, precision, quant)
    sampling = sampling_bytes(checkpoint, min(pixels, sampled_pixels or pixels), precision)
    decoding = decoding_bytes(checkpoint, pixels, precision)
    without_text = room - text.fixed - dit.total - vae.total
    with_text = without_text - sum(text.layers.values())
    too_large = device.type == "cpu" and text.total > CPU_TEXT_BYTES
    # The text encoder is the first to leave the device. It also leaves if that spares the VAE from decoding in strips.
    forces_strips = with_text < decoding <= without_text
    if with_text >= sampling and not forces_strips and not too_large:
        return Plan(text, dit, vae, room, pixels, working_bytes=max(sampling, decoding))
    working = max(sampling, 2 * text.largest_layer)
    if without_text >= working:
        return Plan(text, dit, vae, room, pixels, frozenset(text.layers), working_bytes=max(working, decoding))

    for_transformer = room - text.fixed - vae.total
    least = dit.fixed + SLOTS * dit.largest_layer + working
    if for_transformer < least:
        raise NotEnoughMemoryError(
            f"the model in {dtype_name(precision.weights)} with a picture of {pixels / 2**20:.2g} megapixels needs "
            f"{(room - for_transformer + least) / GIB:.2f} GiB, but {device} has {max(0, room) / GIB:.2f} GiB for it; "
            "try a smaller size or `quant=int8`, or free some memory"
        )
    spare = max(working, min(decoding, MAX_KEPT_FOR_DECODING))
    blocks = plan_blocks(dit, for_transformer - spare, spare, device, host_room)
    return Plan(
        text, dit, vae, room, pixels, frozenset(text.layers), blocks.streamed, blocks.pinned, max(working, decoding)
    )


def plan_blocks(
    dit: Footprint, weight_bytes: float, spare_bytes: float, device: torch.device, host_room: float
) -> BlockPlan:
    """Keeps as many blocks as fit into `weight_bytes`, beside the slots that the others are streamed through."""
    if dit.total <= weight_bytes:
        return BlockPlan(spare_bytes=spare_bytes)
    count = max(0, int((weight_bytes - dit.fixed) // dit.largest_layer) - SLOTS)
    streamed = frozenset(dit.layers) - set(_in_order_of_staying(dit)[:count])
    pinned = device.type == "cuda" and sum(dit.layers[name] for name in streamed) < 0.8 * host_room
    return BlockPlan(streamed, pinned, spare_bytes)


def _in_order_of_staying(dit: Footprint) -> list[str]:
    """Returns the blocks that run at each step, in bit-reversed order.

    However many stay, they then lie evenly between the rest, whose copies they hide. A plan with one block more or
    fewer keeps all the others, so little moves when the size of the pictures changes.
    """
    each_step = [name for name in dit.layers if not name.startswith("context_refiner")]
    return [each_step[index] for index in sorted(range(len(each_step)), key=lambda index: f"{index:010b}"[::-1])]
