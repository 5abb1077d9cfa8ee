"""Has ComfyUI run graphs on a small model: python run_comfyui_graphs.py COMFYUI BASE TOKENIZER GRAPH.json...

BASE has the folders `models` and `input`, and gets `output`. ComfyUI knows only the published sizes, so the small ones
are put into its configs. Its nodes, samplers and networks run as they are.
"""

import asyncio
import functools
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from transformers import AutoTokenizer

WIDTH, HEADS = 1152, 9
TEXT_ENCODER = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
VAE_WIDTH = 32
# ComfyUI imports these, but only other models use them.
UNUSED_PACKAGES = {
    "torchvision": ["ops", "transforms", "transforms.functional"],
    "torchaudio": ["functional", "transforms"],
}


def use_small_sizes(tokenizer):
    import comfy.model_detection
    import comfy.sd
    import comfy.supported_models
    from comfy.ldm.modules.diffusionmodules import model as vae
    from comfy.text_encoders import llama, z_image

    detect = comfy.model_detection.detect_unet_config
    sizes = {"n_heads": HEADS, "n_kv_heads": HEADS, "axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512]}
    sizes |= {"rope_theta": 256.0, "ffn_dim_multiplier": 8 / 3, "pad_tokens_multiple": 32}
    sizes |= {"z_image_modulation": True, "time_scale": 1000.0}
    comfy.model_detection.detect_unet_config = lambda *given, **named: detect(*given, **named) | sizes
    comfy.supported_models.ZImage.unet_config["dim"] = WIDTH
    comfy.sd.detect_te_model = lambda _: comfy.sd.TEModel.QWEN3_4B
    llama.Qwen3_4BConfig = functools.partial(llama.Qwen3_4BConfig, **TEXT_ENCODER)
    z_image.Qwen2Tokenizer = SimpleNamespace(from_pretrained=lambda *_, **__: tokenizer)
    encoder = vae.Encoder
    vae.Encoder = lambda **config: encoder(**config | {"ch": VAE_WIDTH})


def stand_in_for_missing_packages():
    for package, modules in UNUSED_PACKAGES.items():
        if not importlib.util.find_spec(package):
            sys.modules |= {name: MagicMock() for name in (package, *(f"{package}.{each}" for each in modules))}


def main(comfyui, base, tokenizer, *graphs):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    stand_in_for_missing_packages()
    sys.dont_write_bytecode = True
    sys.path.insert(0, comfyui)
    sys.argv = ["main.py", "--cpu", "--force-fp32", "--fp32-text-enc", "--fp32-vae", "--base-directory", base]
    import comfy.options

    comfy.options.enable_args_parsing()
    import execution
    import nodes

    for name in ("sd3", "model_advanced", "custom_sampler", "string", "primitive", "logic"):
        file = Path(comfyui, "comfy_extras", f"nodes_{name}.py")
        assert asyncio.run(nodes.load_custom_node(str(file), module_parent="comfy_extras")), name
    use_small_sizes(tokenizer)
    server = SimpleNamespace(client_id=None, last_node_id=None, send_sync=lambda *_: None)
    executor = execution.PromptExecutor(server, execution.CacheType.CLASSIC, {"ram": 0, "ram_inactive": 0})
    for file in graphs:
        graph = json.loads(Path(file).read_text())
        is_valid, error, outputs, faults = asyncio.run(execution.validate_prompt(file, graph, None))
        assert is_valid and not faults, (error, faults)
        executor.execute(graph, file, {}, outputs)
        assert executor.success, executor.status_messages


if __name__ == "__main__":
    main(*sys.argv[1:])
