"""Write Z-Image's published files, in name, shape and type, with random values: 65 GB.

    python scripts/random_checkpoint.py FOLDER

FOLDER/hub has the hub's layout, and the three single files beside it hold the same weights. Two GGUF transformers, for
timing, hold other weights. The names and shapes come from diffusers and transformers, not from zimage. The tests use
the same code at a tiny size.
"""

import functools
import itertools
import json
import math
import re
import string
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, ZImageTransformer2DModel
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3Model

sys.path.insert(0, str(Path(__file__).parent.parent))


from zimage.checkpoint.containers.stored import FLOAT_TYPES
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.quant import dequantize_tensor, from_blocks

TEXT_ENCODER = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
TRANSFORMER = {"axes_lens": [1536, 512, 512]}
VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
MATRICES = ("qkv.weight", "out.weight", "w1.weight", "w2.weight", "w3.weight", "adaLN_modulation.0.weight")
GGUF_FILES = {
    "z_image_turbo-Q8_0.gguf": dict.fromkeys(MATRICES, "Q8_0"),
    # As many of each type as the published Q4_K_M has.
    "z_image_turbo-Q4_K.gguf": dict.fromkeys(MATRICES, "Q4_K") | {"qkv.weight": "Q5_K", "w2.weight": "Q6_K"},
}
PUBLISHED_BYTES = {"z_image_turbo_bf16.safetensors": 12_309_866_400, "qwen_3_4b.safetensors": 8_044_982_048}
DIT_RENAMES = {
    r"all_(x_embedder|final_layer)\.2-1": r"\1",
    r"to_[qkv]": "qkv",
    r"to_out\.0": "out",
    r"norm_([qk])": r"\1_norm",
}
VAE_RENAMES = {
    r"up_blocks\.(\d)": lambda match: f"up.{3 - int(match[1])}",
    r"down_blocks": "down",
    r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"resnets": "block",
    r"(up|down)samplers\.0": r"\1sample",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
    r"group_norm": "norm",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
}


def single_file_names(hub_names: list[str], renames: dict) -> dict[str, list[str]]:
    """Returns each single-file name, with the hub tensors that are joined to make it."""
    joined: dict[str, list[str]] = {}
    for hub_name in hub_names:
        name = hub_name
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        joined.setdefault(name, []).append(hub_name)
    return joined


def single_file_shape(name: str, shapes: list[torch.Size]) -> list[int]:
    is_filter = ".attn_1." in name and len(shapes[0]) == 2
    return [sum(shape[0] for shape in shapes), *shapes[0][1:], *([1, 1] if is_filter else [])]


def random_values(name: str, shape: torch.Size, device: str = "cpu") -> Tensor:
    """Returns BF16 values that depend only on the name. Biases and norms are not 0 or 1, which would hide faults."""
    noise = torch.randn(shape, generator=torch.Generator(device).manual_seed(zlib.crc32(name.encode())), device=device)
    if len(shape) == 1:
        return (0.1 * noise if name.endswith("bias") else 1 + 0.2 * noise).bfloat16()
    is_token = "embed_tokens" in name or "pad_token" in name
    return (noise if is_token else noise / math.prod(shape[1:]) ** 0.5).bfloat16()


def make_tokenizer(size: int) -> Qwen2Tokenizer:
    """Returns Qwen's kind of tokenizer, with runs of letters for words. At full size it is as slow to read."""
    letters = string.ascii_lowercase
    runs = ("".join(run) for length in range(1, 5) for run in itertools.product(letters, repeat=length))
    words = (word for run in runs for word in (run, f"Ġ{run}") if len(word) > 1)
    merged = list(itertools.islice(words, size - 259))
    tokenizer = Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), *merged, "<|endoftext|>"])},
        merges=[(word[:-1], word[-1]) for word in merged],
        extra_special_tokens=["<|im_start|>", "<|im_end|>"],
    )
    tokenizer.chat_template = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n\n"
    return tokenizer


def write_file(path: Path, joined: dict[str, list[str]], shapes: dict[str, torch.Size], dtype: torch.dtype) -> None:
    """Writes a tensor at a time, since the safetensors library would hold the whole file in memory."""
    header, end = {}, 0
    for name in sorted(joined):
        shape = single_file_shape(name, [shapes[part] for part in joined[name]])
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": "F32" if dtype.itemsize == 4 else "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    buffer = torch.empty(32 << 20, dtype=torch.uint8, pin_memory=device == "cuda")
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for part in (part for name in header for part in joined[name]):
            data = random_values(part, shapes[part], device).to(dtype).flatten().view(torch.uint8)
            for piece in data.split(len(buffer)):
                file.write(buffer[: len(piece)].copy_(piece).numpy())
    if path.name in PUBLISHED_BYTES and path.stat().st_size != PUBLISHED_BYTES[path.name]:
        raise SystemExit(
            f"{path} has {path.stat().st_size} bytes, but the published file has {PUBLISHED_BYTES[path.name]}"
        )


def write_gguf(path: Path, joined: dict[str, list[str]], shapes: dict[str, torch.Size], kinds: dict[str, str]) -> None:
    """Writes a file for timing. A main layer's matrix has the type that `kinds` gives its ending, and repeats rows."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    writer = gguf.GGUFWriter(path, "lumina2")
    entries = {}
    for name, parts in joined.items():
        shape = single_file_shape(name, [shapes[part] for part in parts])
        kind = "F32" if len(shape) == 1 else "BF16"
        for ending in kinds:
            if name.startswith("layers.") and name.endswith(ending):
                kind = kinds[ending]
        entries[name] = kind, shape
        ggml_type = gguf.GGMLQuantizationType[kind]
        byte_shape = gguf.quant_shape_to_byte_shape(shape, ggml_type)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, (kind, shape) in entries.items():
        if kind in FLOAT_TYPES:
            values = torch.cat([random_values(part, shapes[part], device) for part in joined[name]])
            writer.write_tensor_data(values.to(FLOAT_TYPES[kind]).flatten().view(torch.uint8).cpu().numpy())
        else:
            writer.write_tensor_data(np.tile(_random_blocks(kind.lower(), shape[1]), shape[0] // 256))
    writer.close()


@functools.cache
def _random_blocks(mode: str, depth: int) -> np.ndarray:
    """Returns the bytes of 256 rows of random codes, with FP16 scales that give weights of the usual size."""
    layout = BLOCK_FORMATS[mode]
    generator = torch.Generator().manual_seed(depth)
    data = torch.randint(256, (256 * depth // layout.values, layout.bytes), dtype=torch.uint8, generator=generator)
    # The fields of two bytes are a block's scale and, in some formats, the offset that centres its codes.
    fp16_fields = [field.view(torch.float16) for field in data.split(layout.fields, 1) if field.shape[1] == 2]
    middle_code = 15.5 if mode == "q5_k" else 7.5

    def set_scale(scale: float) -> None:
        for field, factor in zip(fp16_fields, (1, middle_code), strict=False):
            field.fill_(scale * factor)

    set_scale(1)
    deviation = dequantize_tensor(from_blocks(data, mode, (256, depth))).std().item()
    set_scale(1 / (deviation * depth**0.5))
    return data.flatten().numpy()


def write_checkpoint(folder: Path) -> None:
    hub = folder / "hub"
    with torch.device("meta"):
        encoder, dit = Qwen3Model(Qwen3Config(**TEXT_ENCODER)), ZImageTransformer2DModel(**TRANSFORMER)
        vae = AutoencoderKL(**VAE)
    encoder.config.save_pretrained(hub / "text_encoder")
    dit.save_config(hub / "transformer")
    vae.save_config(hub / "vae")
    FlowMatchEulerDiscreteScheduler(shift=3.0).save_config(hub / "scheduler")
    index = {
        "_class_name": "ZImagePipeline",
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "Qwen3Model"],
        "tokenizer": ["transformers", "Qwen2Tokenizer"],
        "transformer": ["diffusers", "ZImageTransformer2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    (hub / "model_index.json").write_text(json.dumps(index))

    jobs, half, full = [], torch.bfloat16, torch.float32
    for model, prefix, stem, shards, dtype, single, renames, single_dtype in (
        (dit, "", "transformer/diffusion_pytorch_model", 3, full, "z_image_turbo_bf16.safetensors", DIT_RENAMES, half),
        (encoder, "model.", "text_encoder/model", 3, half, "qwen_3_4b.safetensors", {}, half),
        (vae, "", "vae/diffusion_pytorch_model", 1, half, "ae.sft", VAE_RENAMES, full),
    ):
        shapes = {name: tensor.shape for name, tensor in model.state_dict(prefix=prefix).items()}
        joined = single_file_names(list(shapes), renames)
        jobs.append((write_file, folder / single, joined, shapes, single_dtype))
        if model is dit:
            jobs += [(write_gguf, folder / name, joined, shapes, kinds) for name, kinds in GGUF_FILES.items()]
        homes = {}
        for shard in range(shards):
            numbering = f"-{shard + 1:05}-of-{shards:05}" if shards > 1 else ""
            path = hub / f"{stem}{numbering}.safetensors"
            names = list(shapes)[shard * len(shapes) // shards : (shard + 1) * len(shapes) // shards]
            homes |= dict.fromkeys(names, path.name)
            jobs.append((write_file, path, {name: [name] for name in names}, shapes, dtype))
        if shards > 1:
            (hub / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    with ThreadPoolExecutor(len(jobs)) as pool:
        written = [pool.submit(*job) for job in jobs]
        make_tokenizer(151_669).save_pretrained(hub / "tokenizer")
        for job in written:
            job.result()


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]))
