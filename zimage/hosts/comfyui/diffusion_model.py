"""Our transformer behind the call that ComfyUI makes of its own."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.errors import InputError
from zimage.hosts.comfyui import patches
from zimage.hosts.guest import Pacer, Unsupported
from zimage.model.dit import Hints, Stream
from zimage.model.positions import PATCH
from zimage.transformer import Transformer

# ComfyUI works its positions out as it needs them. These are for a 32,768-pixel side.
ROPE_LENGTHS = (8192, 2048, 2048)


def transformer_of(stock: Any, **options: Any) -> Transformer:
    """`stock` is ComfyUI's transformer, with no patches applied. The options are those of `from_tensors`."""
    config = {
        "axes_dims": stock.axes_dims,
        "axes_lens": ROPE_LENGTHS,
        "rope_theta": stock.rope_embedder.theta,
        "t_scale": stock.time_scale,
        "norm_eps": stock.layers[0].ffn_norm1.eps,
    }
    # These tensors stay as they are when ComfyUI later moves or patches its parameters.
    tensors = {name: tensor.detach() for name, tensor in stock.state_dict().items()}
    return Transformer.from_tensors(tensors, config, **options)


class DiffusionModel:
    def __init__(self, transformer: Transformer) -> None:
        self.transformer = transformer
        self.pacer = Pacer()

    def __call__(
        self,
        x: Tensor,
        timesteps: Tensor,
        context: Tensor,
        *_: Any,
        transformer_options: Mapping[str, Any] = {},
        **conditions: Any,
    ) -> Tensor:
        """x: [pictures, channels, height, width]. `timesteps` are sigmas. Returns the direction towards the noise."""
        try:
            patches.require_plain_options(transformer_options)
            if conditions.get("ref_latents"):
                raise Unsupported("reference pictures")
        except Unsupported as error:
            raise InputError(f"zimage cannot run {error}, which came during the sampling; bypass its node") from None
        height, width = x.shape[2:]
        if height % PATCH or width % PATCH:
            x = F.pad(x, (0, -width % PATCH, 0, -height % PATCH), "circular")
        times = (1 - timesteps).expand(len(x))
        controls = None
        if any(transformer_options.get("patches", {}).get(place) for place in patches.CONTROL_PLACES):
            each_picture = zip(x.split(1), times.split(1), strict=True)
            controls = [functools.partial(self._hints, transformer_options, *each) for each in each_picture]
        # In FP32 the direction is not rounded once more, and cannot pass FP16's range.
        directions = self.transformer(x.float(), times, context, controls)
        self.pacer.wait_for_previous_step(self.transformer.device)
        return torch.stack(directions)[:, :, :height, :width].neg()

    def _hints(self, options: Mapping[str, Any], x: Tensor, time: Tensor, image: Tensor, rope: Tensor) -> Hints:
        """Z-Image's ControlNet patch adds its hint to `img` in place. Given zeros, it leaves the hint itself."""
        dit, tokens = self.transformer.weights.dit, len(image)
        cos, sin = rope[:tokens].unbind(-1)
        shared = {
            "x": x,
            "txt": None,
            "vec": dit.embed_times(time).to(x.dtype),
            "pe": torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))[None, :, None],
            "transformer_options": options,
        }

        def hint(place: str, index: int, first_input: Tensor, length: int) -> Tensor:
            added = image.new_zeros(length, image.shape[1])
            arguments = shared | {"img": added[None, :tokens].to(x.dtype), "img_input": first_input[None].to(x.dtype)}
            arguments |= {"block_index": index, "block_type": place}
            with torch.inference_mode():  # ComfyUI's own tensors were made in this mode.
                for patch in options["patches"].get(place, ()):
                    patch(dict(arguments))
            added[:tokens] = arguments["img"][0]  # type: ignore[index]
            return added

        def for_layers(refined: Stream, caption: Tensor) -> Iterator[Tensor]:
            first_input = refined.total(dit.config.eps)
            for index in range(dit.config.layers):
                yield hint("double_block", index, first_input, len(rope))

        for_refiners = [hint("noise_refiner", index, image, tokens) for index in range(dit.config.refiner_layers)]
        return Hints(list(for_refiners), for_layers)
