"""Small random checkpoints, built and written by diffusers."""

import contextlib
from pathlib import Path

import diffusers
import numpy as np
import pytest
import random_checkpoint as published
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import Qwen3Config, Qwen3Model

from zimage import ZImagePipeline
from zimage.devices import GIB
from zimage.engine import Engine, why_unavailable
from zimage.loading import planning
from zimage.request.model import ModelSpec
from zimage.request.request import Request

ROOT = Path(__file__).resolve().parents[2]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VOCABULARY = 1000
TEXT_ENCODER = published.TEXT_ENCODER | {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
TRANSFORMER = published.TRANSFORMER | {"dim": 384, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "cap_feat_dim": 64}
VAE = published.VAE | {"block_out_channels": [32, 32, 64, 64], "layers_per_block": 1}


def make_reference(text_encoder=None, transformer=None, vae=None, shift=3.0, ffn_dim=None):
    pipe = diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=shift),
        diffusers.AutoencoderKL(**VAE | (vae or {})),
        Qwen3Model(Qwen3Config(**TEXT_ENCODER | (text_encoder or {}))),
        published.make_tokenizer(VOCABULARY),
        diffusers.ZImageTransformer2DModel(**TRANSFORMER | (transformer or {})),
    )
    if ffn_dim:  # diffusers has no setting for it, and always takes 8/3 of the width.
        for block in (*pipe.transformer.noise_refiner, *pipe.transformer.context_refiner, *pipe.transformer.layers):
            block.feed_forward = type(block.feed_forward)(pipe.transformer.config.dim, ffn_dim)
    for model in (pipe.text_encoder, pipe.transformer, pipe.vae):
        for name, weight in model.eval().state_dict().items():
            weight.copy_(published.random_values(name, weight.shape))
    pipe.set_progress_bar_config(disable=True)
    return pipe


def make_harsh(pipe):
    """As trained weights are: a few channels 16 times the rest, and values far past FP16's 65504."""
    for name, weight in pipe.transformer.state_dict().items():
        if name.endswith(("attention_norm1.weight", "ffn_norm1.weight")):
            weight[5::97] *= 16
        if name.endswith(("w3.weight", "to_v.weight")):
            weight *= 2**15
    for name, weight in pipe.text_encoder.state_dict().items():
        if name.endswith(("embed_tokens.weight", "o_proj.weight")):
            weight *= 2**13
        if name.endswith("up_proj.weight"):
            weight *= 2**15
    return pipe


def single_file_tensors(pipe):
    """The tensors of the three single files, by `from_files` argument."""

    def converted(state, renames):
        return {
            name: torch.cat([state[part] for part in parts]).reshape(
                published.single_file_shape(name, [state[part].shape for part in parts])
            )
            for name, parts in published.single_file_names(list(state), renames).items()
        }

    return {
        "diffusion_model": converted(pipe.transformer.state_dict(), published.DIT_RENAMES),
        "llm": converted(pipe.text_encoder.state_dict(prefix="model."), {}),
        "vae": converted(pipe.vae.state_dict(), published.VAE_RENAMES),
    }


def save(path, tensors):
    save_file(tensors, path)
    return path


def paint(pipe, prompt="a lovely cat", seed=0, **changes):
    """The same call for our pipeline and diffusers'."""
    pipe.set_progress_bar_config(disable=True)
    settings = {"height": 48, "width": 80, "num_inference_steps": 3, "guidance_scale": 0.0, "output_type": "np"}
    prompt = list(prompt) if isinstance(prompt, list) else prompt  # diffusers writes into the list.
    return pipe(prompt, **settings | {"generator": torch.Generator().manual_seed(seed)} | changes).images


def placed(pipe, device):
    """As `pipe.to(device)`, but it reads no weights yet."""
    pipe.engine.move(device, None)
    return pipe


def draw(pipe, **settings):
    """The engine's picture, as the command draws it."""
    return pipe.engine.generate(Request(**settings)).to_pil()


def full_size(dtype="bfloat16", quant=None):
    return ZImagePipeline(Engine.with_random_weights(ModelSpec(dtype=dtype, quant=quant))).to("cuda")


def psnr(a, b, peak=1.0):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    assert a.shape == b.shape
    assert b.std() > 0.05 * peak, "a flat picture would prove nothing"
    return 10 * np.log10(peak**2 / max(np.mean((a - b) ** 2), 1e-20))


def pixels(path):
    return np.asarray(Image.open(path)) / 255


def difference(*paths):
    """Returns the largest difference between two picture files, in levels."""
    a, b = (np.asarray(Image.open(path), int) for path in paths)
    return np.abs(a - b).max()


def photo(width, height, seed=0):
    """Smooth, as photos are."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def make_lora(pipe, seed=0, size=0.3):
    """Down and up of rank 4 for every block's linear layers, whose product is about `size` times the weight."""
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, module in pipe.transformer.named_modules():
        if isinstance(module, torch.nn.Linear) and name.startswith(("layers", "noise_refiner", "context_refiner")):
            down = torch.randn(4, module.in_features, generator=generator) / module.in_features**0.5
            factors[name] = down, torch.randn(module.out_features, 4, generator=generator) * size / 2
    return factors


def spelled(factors, key="diffusion_model.{}.lora_{}.weight", letters="AB", rename=lambda module: module, alpha=None):
    tensors = {}
    for module, (down, up) in factors.items():
        tensors |= {
            key.format(rename(module), letters[0]): down.clone(),
            key.format(rename(module), letters[1]): up.clone(),
        }
        if alpha:
            tensors[key.split(".lora")[0].format(rename(module)) + ".alpha"] = torch.tensor(alpha)
    return tensors


def squeezed(folder, device, blocks, pixels=48 * 80, **options):
    """With room for no text encoder, and for that many of the transformer's blocks."""
    pipe = placed(ZImagePipeline.from_pretrained(folder, **options), device)
    plan, precision = pipe.plan, pipe.engine._model.placement.precision
    working = max(
        planning.sampling_bytes(pipe.engine._model.checkpoint, pixels, precision),
        planning.decoding_bytes(pipe.engine._model.checkpoint, pixels, precision),
    )
    room = plan.transformer.fixed + plan.vae.total + (2.01 + blocks) * plan.transformer.largest_layer + working
    return placed(ZImagePipeline.from_pretrained(folder, max_vram=room / GIB, **options), device)


def box_mask(size, box):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


CONTROL_NETS = {"1": (16, None), "2.0": (33, "control_layers"), "2.1": (33, "control_noise_refiner")}


def control_net(version, path, dim=384):
    net = diffusers.ZImageControlNetModel([0, 2, 4], [0, 1], *CONTROL_NETS[version], dim=dim, n_heads=3, n_kv_heads=3)
    for name, weight in net.eval().state_dict().items():
        weight.copy_(published.random_values(name, weight.shape))
    untrained = {"control_noise_refiner.0.before_proj.weight": torch.zeros(dim, dim)} if version == "2.0" else {}
    return net, save(path, dict(net.state_dict()) | untrained)


@contextlib.contextmanager
def as_its_authors(net, transformer, scale):
    """diffusers adds the refiners' hints only to the ControlNet's own copy of the picture. These hooks mend that."""
    hints, in_main = [], []

    def keep(block, inputs, output):
        if not hints:
            hints.extend(output[:-1])

    def add(index):
        return lambda block, inputs, output: output + scale * hints[index] if in_main and hints else None

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(net.register_forward_pre_hook(lambda *_: hints.clear() or in_main.clear()))
        hooks.enter_context(net.register_forward_hook(lambda *_: in_main.append(True)))
        if net.add_control_noise_refiner:
            hooks.enter_context(getattr(net, net.add_control_noise_refiner)[-1].register_forward_hook(keep))
        for index, block in enumerate(transformer.noise_refiner):
            hooks.enter_context(block.register_forward_hook(add(index)))
        yield


def lacks_fp8(device):
    return why_unavailable("fp8", torch.device(device, 0)) is not None
