"""FLUX.1's autoencoder. Pictures are channels-last throughout: [height, width, channels]."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zimage import ops
from zimage.errors import CheckpointError
from zimage.model.strips import Strips
from zimage.model.weights import Weights

EPS = 1e-6
Activations = Tensor | Strips


@dataclass(frozen=True)
class VaeConfig:
    widths: tuple[int, ...] = (512, 512, 256, 128)
    """The channels of each level, in the order in which the decoder runs them."""
    blocks: int = 3
    latent_channels: int = 16
    groups: int = 32
    attention: bool = True
    quant_conv: bool = False
    post_quant_conv: bool = False
    scale: float = 0.3611
    shift: float = 0.1159

    def __post_init__(self) -> None:
        if any(width % self.groups for width in self.widths):
            raise CheckpointError(
                f"widths of {self.widths} do not divide into {self.groups} groups; "
                "name a folder whose config.json gives this model's norm_num_groups"
            )

    @property
    def zoom(self) -> int:
        return 2 ** (len(self.widths) - 1)


class Conv:
    def __init__(self, weights: Weights, channels: int, features: int, taps: int = 3) -> None:
        self.weight = weights.inner("weight", features, taps, taps, channels)
        self.bias = weights.fp32("bias", features)

    def __call__(self, x: Activations, residual: Any = None, enlarge: bool = False) -> Any:
        if isinstance(x, Strips):
            return x.conv(self.weight, self.bias, residual, enlarge)
        return ops.conv(x, self.weight, self.bias, residual, enlarge)


class Norm:
    def __init__(self, config: VaeConfig, weights: Weights, channels: int) -> None:
        self.weight = weights.fp32("weight", channels)
        self.bias = weights.fp32("bias", channels)
        self.groups = config.groups

    def __call__(self, x: Activations, activate: bool = True) -> Any:
        if isinstance(x, Strips):
            return x.group_norm(self.weight, self.bias, self.groups, EPS)
        return ops.group_norm(x, self.weight, self.bias, self.groups, EPS, activate)


class Resnet:
    def __init__(self, config: VaeConfig, weights: Weights, channels: int, features: int) -> None:
        self.norm1 = Norm(config, weights.within("norm1"), channels)
        self.conv1 = Conv(weights.within("conv1"), channels, features)
        self.norm2 = Norm(config, weights.within("norm2"), features)
        self.conv2 = Conv(weights.within("conv2"), features, features)
        self.shortcut = Conv(weights.within("shortcut"), channels, features, taps=1) if channels != features else None

    def __call__(self, x: Activations) -> Activations:
        y = self.norm2(self.conv1(self.norm1(x)))
        return self.conv2(y, residual=self.shortcut(x) if self.shortcut else x)


class Attention:
    """One head, as wide as the picture has channels."""

    def __init__(self, config: VaeConfig, weights: Weights, channels: int) -> None:
        self.norm = Norm(config, weights.within("norm"), channels)
        self.qkv = Conv(weights.within("qkv"), channels, 3 * channels, taps=1)
        self.out = Conv(weights.within("out"), channels, channels, taps=1)

    def __call__(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x, activate=False)).flatten(0, 1)[:, None].chunk(3, dim=-1)
        return self.out(ops.wide_attention(q, k, v).reshape(x.shape), residual=x)


def _middle(config: VaeConfig, weights: Weights, width: int) -> list[Resnet | Attention]:
    first, second = (Resnet(config, weights.within(f"middle.{index}"), width, width) for index in range(2))
    return (
        [first, Attention(config, weights.within("attention"), width), second] if config.attention else [first, second]
    )


class Encoder:
    def __init__(self, config: VaeConfig, weights: Weights) -> None:
        self.config = config
        width = config.widths[-1]
        moments = 2 * config.latent_channels
        self.conv_in = Conv(weights.within("conv_in"), 3, width)
        self.levels: list[tuple[list[Resnet], Conv | None]] = []
        for level, features in enumerate(reversed(config.widths)):
            scope = weights.within(f"levels.{level}")
            last = level == len(config.widths) - 1
            blocks = [
                Resnet(config, scope.within(str(i)), features if i else width, features)
                for i in range(config.blocks - 1)
            ]
            self.levels.append((blocks, None if last else Conv(scope.within("shrink"), features, features)))
            width = features
        self.middle = _middle(config, weights, width)
        self.norm_out = Norm(config, weights.within("norm_out"), width)
        self.conv_out = Conv(weights.within("conv_out"), width, moments)
        self.quant = Conv(weights.within("quant"), moments, moments, taps=1) if config.quant_conv else None

    def __call__(self, picture: Tensor, noise: Tensor | None = None, spare_bytes: float | None = None) -> Tensor:
        """picture: [height, width, 3] from 0 to 1. Returns a latent: the posterior's mean, or its sample at `noise`."""
        return self.latent(self.moments(picture, spare_bytes), noise)

    def latent(self, moments: Tensor, noise: Tensor | None) -> Tensor:
        mean, log_variance = moments.chunk(2)
        latent = mean if noise is None else mean + (log_variance.clamp(-30, 20) / 2).exp() * noise.to(mean.device)
        return (latent - self.config.shift) * self.config.scale

    def moments(self, picture: Tensor, spare_bytes: float | None) -> Tensor:
        """Returns the posterior's mean and then its log variance, [2 * channels, height, width]."""
        device = self.conv_in.weight.device
        x: Any = ops.scale(picture.to(device), 2, -1).to(self.conv_in.weight.dtype)
        x = self.conv_in(x if spare_bytes is None else Strips.of(x, device, spare_bytes))
        for blocks, shrink in self.levels:
            for block in blocks:
                x = block(x)
            if shrink:  # The odd pixels equal a convolution with a stride of 2 that is padded below and on the right.
                x = shrink(x)
                x = x[1::2, 1::2].contiguous() if isinstance(x, Tensor) else x.odd_pixels()
        x = x if isinstance(x, Tensor) else x.data.to(device)
        for middle in self.middle:
            x = middle(x)
        x = self.conv_out(self.norm_out(x))
        return (self.quant(x) if self.quant else x).float().permute(2, 0, 1)


class Decoder:
    def __init__(self, config: VaeConfig, weights: Weights) -> None:
        self.config = config
        latent = config.latent_channels
        width = config.widths[0]
        self.post_quant = Conv(weights.within("post_quant"), latent, latent, taps=1) if config.post_quant_conv else None
        self.conv_in = Conv(weights.within("conv_in"), latent, width)
        self.middle = _middle(config, weights, width)
        self.levels: list[tuple[list[Resnet], Conv | None]] = []
        for level, features in enumerate(config.widths):
            scope = weights.within(f"levels.{level}")
            last = level == len(config.widths) - 1
            blocks = [
                Resnet(config, scope.within(str(i)), features if i else width, features) for i in range(config.blocks)
            ]
            self.levels.append((blocks, None if last else Conv(scope.within("enlarge"), features, features)))
            width = features
        self.norm_out = Norm(config, weights.within("norm_out"), width)
        self.conv_out = Conv(weights.within("conv_out"), width, 3)

    def __call__(self, latent: Tensor, spare_bytes: float | None = None) -> Tensor:
        """latent: [channels, height, width]. Returns [zoom * height, zoom * width, 3], from about -1 to 1.

        With `spare_bytes`, it works in strips to stay within them, and the result may be in main memory.
        """
        x: Any = ops.scale(latent, 1 / self.config.scale, self.config.shift)
        x = x.permute(1, 2, 0).to(self.conv_in.weight.dtype).contiguous()
        x = self.conv_in(self.post_quant(x) if self.post_quant else x)
        for block in self.middle:
            x = block(x)
        x = x if spare_bytes is None else Strips.of(x, x.device, spare_bytes)
        for blocks, enlarge in self.levels:
            for block in blocks:
                x = block(x)
            if enlarge:
                x = enlarge(x, enlarge=True)
        x = self.conv_out(self.norm_out(x))
        return x.data if isinstance(x, Strips) else x
