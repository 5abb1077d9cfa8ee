"""Maps each tensor that a network asks for to the stored tensors that are joined, row after row, to make it.

The transformer and the VAE each have two spellings: the hub's, and that of ComfyUI's single files.
"""

from zimage.model.control import ControlConfig
from zimage.model.dit import DiTConfig
from zimage.model.qwen import QwenConfig
from zimage.model.vae import VaeConfig

NameTable = dict[str, list[str]]

QWEN_LAYER = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "qk_norm": ["self_attn.q_norm", "self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "ffn_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
HUB_BLOCK = {
    "qkv": ["attention.to_q", "attention.to_k", "attention.to_v"],
    "qk_norm": ["attention.norm_q", "attention.norm_k"],
    "out": ["attention.to_out.0"],
    "gate_up": ["feed_forward.w1", "feed_forward.w3"],
    "down": ["feed_forward.w2"],
}
SINGLE_BLOCK = HUB_BLOCK | {
    "qkv": ["attention.qkv"],
    "qk_norm": ["attention.q_norm", "attention.k_norm"],
    "out": ["attention.out"],
}
BLOCK_NORMS = ["attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"]


def _weights(scope: str, stored_scope: str, modules: NameTable) -> NameTable:
    return {f"{scope}.{own}": [f"{stored_scope}.{name}.weight" for name in names] for own, names in modules.items()}


def _weights_and_biases(modules: NameTable) -> NameTable:
    return {
        f"{own}.{kind}": [f"{name}.{kind}" for name in names]
        for own, names in modules.items()
        for kind in ("weight", "bias")
    }


def qwen_names(config: QwenConfig) -> NameTable:
    table = {"embedding": ["embed_tokens.weight"]}
    for index in range(config.layers):
        table |= _weights(f"layers.{index}", f"layers.{index}", QWEN_LAYER)
    return table


def dit_names(config: DiTConfig, hub: bool) -> NameTable:
    noise = [f"noise_refiner.{index}" for index in range(config.refiner_layers)]
    context = [f"context_refiner.{index}" for index in range(config.refiner_layers)]
    modulated = noise + [f"layers.{index}" for index in range(config.layers)]
    embedder, final = ("all_x_embedder.2-1", "all_final_layer.2-1") if hub else ("x_embedder", "final_layer")
    table = _weights_and_biases(
        {
            "time_in": ["t_embedder.mlp.0"],
            "time_out": ["t_embedder.mlp.2"],
            "modulation": [f"{block}.adaLN_modulation.0" for block in modulated],
            "caption_in": ["cap_embedder.1"],
            "image_in": [embedder],
            "final_modulation": [f"{final}.adaLN_modulation.1"],
            "image_out": [f"{final}.linear"],
        }
    )
    if config.is_twinflow:
        table |= _weights_and_biases(
            {"target_time_in": ["t_embedder_2.mlp.0"], "target_time_out": ["t_embedder_2.mlp.2"]}
        )
    table |= {"caption_norm": ["cap_embedder.0.weight"], "caption_pad": ["cap_pad_token"], "image_pad": ["x_pad_token"]}
    table["norms"] = [f"{block}.{norm}.weight" for block in modulated + context for norm in BLOCK_NORMS]
    for block in modulated + context:
        table |= _weights(block, block, HUB_BLOCK if hub else SINGLE_BLOCK)
    return table


def vae_level(level: int, levels: int, hub: bool) -> str:
    """Single files number the levels backwards."""
    return f"decoder.up_blocks.{level}" if hub else f"decoder.up.{levels - 1 - level}"


def control_names(config: ControlConfig) -> NameTable:
    refiner = [f"control_noise_refiner.{index}" for index in range(config.refiners)]
    layers = [f"control_layers.{index}" for index in range(len(config.places))]
    modules = {"image_in": ["control_all_x_embedder.2-1"]}
    modules["modulation"] = [f"{block}.adaLN_modulation.0" for block in refiner + layers]
    table = {"norms": [f"{block}.{norm}.weight" for block in refiner + layers for norm in BLOCK_NORMS]}
    for block in refiner + layers:
        table |= _weights(block, block, HUB_BLOCK)
        modules |= {f"{block}.{when}": [f"{block}.{when}_proj"] for when in ("before", "after")}
    return table | _weights_and_biases(modules)


def vae_names(config: VaeConfig, hub: bool, half: str = "decoder") -> NameTable:
    def spelled(in_hub: str, in_single_file: str) -> str:
        return in_hub if hub else in_single_file

    modules = {"conv_in": [f"{half}.conv_in"], "conv_out": [f"{half}.conv_out"]}
    modules |= {"quant": ["quant_conv"], "post_quant": ["post_quant_conv"]}
    modules["norm_out"] = [f"{half}.{spelled('conv_norm_out', 'norm_out')}"]
    attention = f"{half}.{spelled('mid_block.attentions.0', 'mid.attn_1')}"
    modules["attention.norm"] = [f"{attention}.{spelled('group_norm', 'norm')}"]
    modules["attention.qkv"] = [f"{attention}.{spelled('to_', '')}{letter}" for letter in "qkv"]
    modules["attention.out"] = [f"{attention}.{spelled('to_out.0', 'proj_out')}"]
    resnets = {f"middle.{i}": f"{half}.{spelled(f'mid_block.resnets.{i}', f'mid.block_{i + 1}')}" for i in range(2)}
    for level in range(len(config.widths)):
        down = f"encoder.{spelled('down_blocks', 'down')}.{level}"
        scope = vae_level(level, len(config.widths), hub) if half == "decoder" else down
        modules[f"levels.{level}.enlarge"] = [f"{scope}.{spelled('upsamplers.0', 'upsample')}.conv"]
        modules[f"levels.{level}.shrink"] = [f"{scope}.{spelled('downsamplers.0', 'downsample')}.conv"]
        resnets |= {f"levels.{level}.{i}": f"{scope}.{spelled('resnets', 'block')}.{i}" for i in range(config.blocks)}
    for own, stored in resnets.items():
        modules |= {f"{own}.{name}": [f"{stored}.{name}"] for name in ("norm1", "conv1", "norm2", "conv2")}
        modules[f"{own}.shortcut"] = [f"{stored}.{spelled('conv_shortcut', 'nin_shortcut')}"]
    return _weights_and_biases(modules)
