"""What a front end may know of an engine's model."""

from dataclasses import dataclass

import torch

from zimage.engine.placement import Placement
from zimage.request.model import Defaults, ModelSpec


@dataclass(frozen=True, kw_only=True)
class Description:
    spec: ModelSpec
    name: str
    variant: str
    defaults: Defaults
    default_size: int
    has_control_net: bool
    has_random_weights: bool
    is_stored_quantized: bool
    latent_channels: int
    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype
    quant: str | None
    attention: str | None


def describe(placement: Placement) -> Description:
    checkpoint = placement.checkpoint
    return Description(
        spec=placement.spec,
        name=checkpoint.name,
        variant=checkpoint.variant,
        defaults=checkpoint.defaults,
        default_size=checkpoint.default_size,
        has_control_net=checkpoint.control is not None,
        has_random_weights=checkpoint.transformer.stored is None,
        is_stored_quantized=bool(checkpoint.transformer.modes),
        latent_channels=checkpoint.vae.config.latent_channels,
        device=placement.device,
        dtype=placement.dtype,
        activation_dtype=placement.precision.inner,
        quant=placement.quant,
        attention=placement.attention,
    )
