"""ControlNet Union: a second stack of transformer blocks, whose outputs are added to the main stack's as hints."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from zimage import ops
from zimage.model.dit import Block, DiT, DiTConfig, Hints, Modulation, Stream, dense, embed, project
from zimage.model.positions import PATCH
from zimage.model.weights import Weights


@dataclass(frozen=True)
class ControlConfig:
    dit: DiTConfig
    places: tuple[int, ...]
    """The transformer's layers that get a hint."""
    channels: int
    """The channels of the control latent. From version 2.0 on, they include a mask and the masked picture."""
    refining: Literal["plain", "by layers", "by refiners"]
    """How the control picture is refined.

    Version 1 is "plain": its refiners give no hints. Version 2.0 is "by layers": its main blocks also refine, and give
    hints to the transformer's refiners. Version 2.1 is "by refiners": its own refiners give those hints.
    """

    @property
    def refiners(self) -> int:
        return 0 if self.refining == "by layers" else self.dit.refiner_layers


class HintBlock:
    def __init__(self, config: DiTConfig, first: bool, weights: Weights) -> None:
        self.block = Block(config, weights)
        self.after = dense(weights, "after", config.dim, config.dim)
        self.before = dense(weights, "before", config.dim, config.dim) if first else None

    def __call__(self, control: Tensor, main: Tensor, rope: Tensor, affine: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the control stream and the hint. The first block adds the main stream to the control stream."""
        stream = Stream(project(control, *self.before).to(main.dtype), main) if self.before else Stream(control)
        control = self.block(stream, rope, affine).total(self.block.eps)
        return control, project(control, *self.after).to(main.dtype)


class ControlNet:
    def __init__(self, config: ControlConfig, weights: Weights) -> None:
        self.config, dit = config, config.dit

        def blocks(name: str, count: int, gives_hints: bool = True) -> list[Any]:
            layers = []
            for index in range(count):
                build: Any = partial(HintBlock, dit, index == 0) if gives_hints else partial(Block, dit)
                layers.append(weights.layer(f"{name}.{index}", build))
            return layers

        self.modulation = Modulation(dit, weights, config.refiners + len(config.places))
        self.image_in = dense(weights, "image_in", dit.dim, PATCH * PATCH * config.channels)
        self.refiner = blocks("control_noise_refiner", config.refiners, config.refining != "plain")
        self.layers = blocks("control_layers", len(config.places))

    def start(self, dit: DiT, patches: Tensor, scale: float, affines: Tensor, image: Tensor, rope: Tensor) -> Hints:
        """Refines the control picture. `image` is the transformer's embedded picture, and `rope` covers all tokens."""
        eps = self.config.dit.eps
        refiner_affines, layer_affines = affines[: len(self.refiner)], affines[len(self.refiner) :]
        control = embed(patches, *self.image_in, dit.image_pad, image.dtype)
        refiner_hints: list[Tensor | None] = []
        if self.config.refining == "plain":
            for block, affine in zip(self.refiner, refiner_affines, strict=True):
                control = block(Stream(control), rope[: len(image)], affine).total(eps)
                refiner_hints.append(None)
        else:
            blocks, block_affines = (self.refiner, refiner_affines) if self.refiner else (self.layers, layer_affines)
            for block, affine in zip(blocks, block_affines, strict=True):
                control, hint = block(control, image, rope[: len(image)], affine)
                if len(refiner_hints) < len(dit.noise_refiner):
                    refiner_hints.append(ops.scale(hint, scale))

        def for_layers(refined: Stream, caption: Tensor) -> Iterator[Tensor | None]:
            stream, main = torch.cat([control, caption]), torch.cat([refined.total(eps), caption])
            for place in range(len(dit.layers)):
                if place in self.config.places:
                    index = self.config.places.index(place)
                    stream, hint = self.layers[index](stream, main, rope, layer_affines[index])
                    yield ops.scale(hint, scale)
                else:
                    yield None

        return Hints(refiner_hints, for_layers)
