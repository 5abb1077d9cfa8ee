"""The kinds of part that a model has: how each is recognised, and how its sizes are read from its files."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from zimage.checkpoint import names
from zimage.checkpoint.containers.stored import OpenFile, Stored
from zimage.errors import CheckpointError
from zimage.model.control import ControlConfig, ControlNet
from zimage.model.dit import DiT, DiTConfig
from zimage.model.positions import PATCH
from zimage.model.qwen import Qwen, QwenConfig
from zimage.model.vae import Decoder, Encoder, VaeConfig
from zimage.model.weights import Weights

ConfigJson = dict[str, Any]
# ComfyUI saves these tensors with any model, and nothing needs them.
STRAYS = r"(.*\.)?(model_sampling\.\w+|logit_scale)"


class Tensors(dict[str, Stored]):
    """A part's tensors by name. Asking for a missing one is a CheckpointError."""

    def __missing__(self, name: str) -> Stored:
        raise CheckpointError(f"the tensor {name} is missing; the weights are incomplete, so download them again")

    def size(self, name: str, axis: int = 0) -> int:
        shape = self[name].shape
        if len(shape) <= axis or not shape[axis]:
            raise CheckpointError(
                f"the tensor {name} has the impossible shape {list(shape)}; download the weights again"
            )
        return shape[axis]

    def count(self, stack: str) -> int:
        """Returns the number of layers in a stack, such as 30 if the last name begins with `stack` and ".29."."""
        pattern = re.compile(rf"{re.escape(stack)}\.(\d{{1,3}})\.")
        return 1 + max((int(match[1]) for match in map(pattern.match, self) if match), default=-1)


def _set_in_config(settings: ConfigJson, **keys: tuple[str, Callable[[Any], Any]]) -> ConfigJson:
    """Returns the fields that config.json sets. `keys` gives each field's key there, and a function to convert it."""
    return {field: convert(settings[key]) for field, (key, convert) in keys.items() if settings.get(key) is not None}


def _integers(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(int, values))


def qwen_config(tensors: Tensors, settings: ConfigJson) -> QwenConfig:
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default" or settings.get("use_sliding_window"):
        raise CheckpointError(
            "scaled RoPE and sliding windows are not supported; use the encoder that came with the model"
        )
    head_dim = tensors.size("layers.0.self_attn.q_norm.weight")
    return QwenConfig(
        vocabulary=tensors.size("embed_tokens.weight"),
        dim=tensors.size("embed_tokens.weight", 1),
        layers=int(settings.get("num_hidden_layers", tensors.count("layers"))) - 1,
        query_heads=tensors.size("layers.0.self_attn.q_proj.weight") // head_dim,
        key_heads=tensors.size("layers.0.self_attn.k_proj.weight") // head_dim,
        head_dim=head_dim,
        ffn_dim=tensors.size("layers.0.mlp.gate_proj.weight"),
        **_set_in_config(settings | rope, rope_theta=("rope_theta", float), eps=("rms_norm_eps", float)),
    )


def _has_hub_dit_names(tensors: Tensors) -> bool:
    return any(".attention.to_" in name for name in tensors)


def dit_config(tensors: Tensors, settings: ConfigJson) -> DiTConfig:
    table = names.dit_names(DiTConfig(), _has_hub_dit_names(tensors))

    def size(own: str, axis: int = 0) -> int:
        return tensors.size(table[own][0], axis)

    return DiTConfig(
        dim=size("image_in.weight"),
        layers=int(settings.get("n_layers", tensors.count("layers"))),
        refiner_layers=int(settings.get("n_refiner_layers", tensors.count("noise_refiner"))),
        head_dim=size("layers.0.qk_norm"),
        ffn_dim=size("layers.0.gate_up"),
        text_dim=size("caption_norm"),
        time_dim=size("time_out.weight"),
        time_hidden_dim=size("time_in.weight"),
        latent_channels=size("image_in.weight", 1) // PATCH**2,
        is_twinflow=any(name.startswith("t_embedder_2.") for name in tensors),
        **_set_in_config(
            settings,
            rope_axes=("axes_dims", _integers),
            rope_lengths=("axes_lens", _integers),
            rope_theta=("rope_theta", float),
            time_scale=("t_scale", float),
            eps=("norm_eps", float),
        ),
    )


def control_config(tensors: Tensors, settings: ConfigJson) -> ControlConfig:
    """`settings` has the transformer's config, if there is a transformer."""
    dit = settings.get("transformer") or DiTConfig()
    count = max(1, tensors.count("control_layers"))
    evenly_spaced = range(0, dit.layers, max(1, dit.layers // count))
    places = _integers(settings.get("control_layers_places") or evenly_spaced)
    are_layers_in_order = sorted(set(places) & set(range(dit.layers))) == list(places)
    if len(places) != count or places[0] != 0 or not are_layers_in_order:
        raise CheckpointError(f"its {count} blocks do not suit a transformer of {dit.layers} layers; use a Union model")
    channels = tensors.size("control_all_x_embedder.2-1.weight", 1) // PATCH**2
    if channels not in (dit.latent_channels, 2 * dit.latent_channels + 1):
        raise CheckpointError(f"it takes {channels} channels, which no known ControlNet Union does")
    if channels == dit.latent_channels:
        return ControlConfig(dit, places, channels, "plain")
    # Versions 2.0 and 2.1 have the same tensors, but 2.0 never trained its refiners, so this one is still all zeros.
    start = tensors.get("control_noise_refiner.0.before_proj.weight")
    trained = start is not None and bool(OpenFile(start.file).values(start).float().any())
    return ControlConfig(dit, places, channels, "by refiners" if trained else "by layers")


def _has_hub_vae_names(tensors: Tensors) -> bool:
    return tensors.count("decoder.up_blocks") > 0


def vae_config(tensors: Tensors, settings: ConfigJson) -> VaeConfig:
    hub = _has_hub_vae_names(tensors)
    levels = max(1, tensors.count("decoder.up_blocks" if hub else "decoder.up"))
    stacks = [f"{names.vae_level(level, levels, hub)}.{'resnets' if hub else 'block'}" for level in range(levels)]
    return VaeConfig(
        widths=tuple(tensors.size(f"{stack}.0.conv1.weight") for stack in stacks),
        blocks=max(map(tensors.count, stacks)),
        latent_channels=tensors.size("decoder.conv_in.weight", 1),
        attention=bool(settings.get("mid_block_add_attention", True)),
        quant_conv="quant_conv.weight" in tensors,
        post_quant_conv="post_quant_conv.weight" in tensors or bool(settings.get("use_post_quant_conv")),
        **_set_in_config(
            settings, groups=("norm_num_groups", int), scale=("scaling_factor", float), shift=("shift_factor", float)
        ),
    )


@dataclass(frozen=True)
class PartKind:
    title: str
    setting: str
    """The setting with which a user names its file."""
    folder: str
    stem: str
    """In a hub folder, the names of its weights' files start with this."""
    prefixes: tuple[str, ...]
    """Fine-tunes and all-in-one files put one of these before its names."""
    markers: tuple[str, ...]
    """Tensors that only this kind has. There are several, so that a file that lacks one is still recognised."""
    unused: str
    """A pattern for stored tensors that Z-Image does not need, where {layers} is the number of layers that run."""
    config: Callable[[Tensors, ConfigJson], Any]
    names: Callable[[Tensors, Any], names.NameTable]
    network: Callable[[Any, Weights], Any]

    def prefix_in(self, stored: Collection[str]) -> str | None:
        """Returns the prefix under which these tensor names hold such a part, or None if they hold none."""
        return next((prefix for prefix in self.prefixes if any(prefix + name in stored for name in self.markers)), None)

    def is_unused(self, name: str, layers: int = -1) -> bool:
        return bool(re.fullmatch(f"{STRAYS}|{self.unused.format(layers=layers)}", name))


TEXT_ENCODER = PartKind(
    title="text encoder",
    setting="llm",
    folder="text_encoder",
    stem="model",
    prefixes=("model.", "", "text_encoders.qwen3_4b.transformer.model.", "text_encoder.model.", "text_encoder."),
    markers=("embed_tokens.weight", "layers.0.self_attn.q_proj.weight"),
    unused=r"norm\.weight|lm_head\.weight|layers\.{layers}\..*|.*\.inv_freq",
    config=qwen_config,
    names=lambda _, config: names.qwen_names(config),
    network=Qwen,
)
TRANSFORMER = PartKind(
    title="diffusion transformer",
    setting="diffusion_model",
    folder="transformer",
    stem="diffusion_pytorch_model",
    prefixes=("", "model.diffusion_model.", "diffusion_model.", "transformer."),
    markers=("cap_embedder.1.weight", "cap_pad_token"),
    unused=r"norm_final\.weight",
    config=dit_config,
    names=lambda tensors, config: names.dit_names(config, _has_hub_dit_names(tensors)),
    network=DiT,
)
VAE = PartKind(
    title="VAE",
    setting="vae",
    folder="vae",
    stem="diffusion_pytorch_model",
    prefixes=("", "vae.", "first_stage_model."),
    markers=("decoder.conv_in.weight", "decoder.conv_out.weight"),
    unused=r"(encoder|quant_conv)\..*",
    config=vae_config,
    names=lambda tensors, config: names.vae_names(config, _has_hub_vae_names(tensors)),
    network=Decoder,
)
VAE_ENCODER = replace(
    VAE,
    unused=r"(decoder|post_quant_conv)\..*",
    names=lambda tensors, config: names.vae_names(config, _has_hub_vae_names(tensors), "encoder"),
    network=Encoder,
)
CONTROL_NET = PartKind(
    title="ControlNet",
    setting="control_net",
    folder="controlnet",
    stem="diffusion_pytorch_model",
    prefixes=("",),
    markers=("control_all_x_embedder.2-1.weight", "control_layers.0.after_proj.weight"),
    unused=r"control_noise_refiner\..*",
    config=control_config,
    names=lambda _, config: names.control_names(config),
    network=ControlNet,
)
PART_KINDS = (TEXT_ENCODER, TRANSFORMER, VAE, CONTROL_NET)
