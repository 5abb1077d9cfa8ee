"""A checkpoint's networks on a device, with their layers where a plan puts them."""

from collections.abc import Callable
from typing import Any

import torch

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.cuda.launch import compiling_in_background
from zimage.loading.builder import Builder
from zimage.loading.kernels import kernel_sources
from zimage.loading.layers import Layers, Moves, rereading
from zimage.loading.memory import Memory, memory_for
from zimage.loading.merging import ActiveLoras
from zimage.loading.planning import Plan
from zimage.loading.streaming import Home
from zimage.model import PICTURE_OPS
from zimage.model.precision import Precision
from zimage.model.qwen import Qwen
from zimage.model.vae import Decoder
from zimage.transformer import Transformer


class Networks:
    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        precision: Precision,
        quant: str | None,
        loras: ActiveLoras,
        text_home: Home,
        reader: Reader,
    ) -> None:
        self.plan, self.device, self.precision = plan, reader.device, precision
        self.text_layers = Layers()
        self.text_home = text_home
        """Where the text encoder's layers wait when they are not on the device."""
        text_memory, vae_memory = (memory_for(sizes.fixed, self.device) for sizes in (plan.text_encoder, plan.vae))
        place = self.text_layers.placer(plan.text_encoder)
        self.text_encoder: Qwen = Builder(checkpoint.text_encoder, None, text_memory, reader, place).network(precision)
        self.vae: Decoder = Builder(checkpoint.vae, None, vae_memory, reader).network(precision)
        text_moves = self._text_moves(plan)
        self.text_layers.read({layer: home for layer, home in text_moves.items() if home == Home.DEVICE}, reader)
        self.transformer = Transformer(checkpoint.transformer, self.device, precision, quant)
        self.transformer.use_loras(loras)
        self.transformer.read(plan.blocks, reader, checkpoint.control)
        self.text_layers.read(self._text_moves(plan), reader)  # Streamed blocks have the first claim on pinned memory.

    def follow(self, plan: Plan) -> None:
        """Reads the layers whose home changes, and no others. All memory is given up before any is taken."""
        if text_moves := self._text_moves(plan):
            self.transformer.graphs.clear()  # The text encoder's graphs are among them, and hold its addresses.
        for layer in text_moves:
            layer.release()
        self.transformer.follow(plan.blocks)
        if text_moves:
            with rereading(text_moves, self.device) as reader:
                self.text_layers.read(text_moves, reader)
        self.plan = plan

    def make_room(self, size: float) -> bool:
        """Returns whether the VAE can have so many bytes. Blocks leave the GPU for that, until the next `follow`."""
        if size <= self.plan.spare_bytes:
            return True
        weights = self.transformer.weights

        def spare() -> float:
            return self.plan.spare_bytes + self.plan.resident_block_bytes - weights.block_bytes

        if self.device.type == "cuda" and spare() < size <= spare() + weights.block_bytes:
            weights.shrink_caches(0)
            self.transformer.release(size - spare(), only_with_copies=True)
        return size <= spare()

    def replace_control(self, part: Part | None) -> None:
        """The new ControlNet's blocks are read by the next `follow`."""
        self.transformer.weights.drop_control()
        if part:
            with Reader(self.device) as reader:
                self.transformer.weights.read_control(part, reader)

    def keep_text_encoder_in_host(self) -> None:
        """Pinning takes longer than one reading of the file, so this is for when more prompts have come."""
        if self.device.type == "cuda" and self.text_home != Home.HOST:
            self.text_home = Home.HOST
            self.follow(self.plan)

    def _text_moves(self, plan: Plan) -> Moves:
        return self.text_layers.moves(plan.streamed_text_layers, self.text_home)


def load_networks(
    checkpoint: Checkpoint,
    plan: Plan,
    device: torch.device,
    precision: Precision,
    quant: str | None,
    loras: ActiveLoras,
    text_home: Home,
    while_reading: Callable[[Networks], None],
) -> Networks:
    """The kernels compile while the weights are read. If `while_reading` raises, the reading stops."""
    stored_modes = checkpoint.transformer.modes | checkpoint.text_encoder.modes
    with Reader(device) as reader:
        with compiling_in_background(device, kernel_sources(PICTURE_OPS, stored_modes, quant, precision, device)):
            networks = Networks(checkpoint, plan, precision, quant, loras, text_home, reader)
        while_reading(networks)
    return networks


def load_alone(part: Part, device: torch.device, precision: Precision) -> Any:
    with Reader(device) as reader:
        return Builder(part, None, Memory(device), reader).network(precision)
