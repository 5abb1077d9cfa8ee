"""Quantises a transformer as SVDQuant does, and writes it in Nunchaku's layout."""

import json

import torch
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LEVELS = {"int4": torch.arange(-8.0, 8).roll(8), "fp4_e2m1_all": torch.cat([E2M1, -E2M1])}
JOINED = {
    "attention.to_qkv": ["attention.to_q", "attention.to_k", "attention.to_v"],
    "attention.to_out.0": ["attention.to_out.0"],
    "feed_forward.net.0.proj": ["feed_forward.w3", "feed_forward.w1"],
    "feed_forward.net.2": ["feed_forward.w2"],
}


def placed(values, place_of):
    """Returns the matrix's values, flat, each at the place that `place_of(row, column)` gives it."""
    places = place_of(torch.arange(len(values))[:, None], torch.arange(values.shape[1]))
    return values.flatten()[places.flatten().argsort()]


class Packer:
    """It has the methods of Nunchaku's own packer, but finds each value's place by a formula."""

    def pack_weight(self, codes):
        def place(n, k):
            tile = n // 128 * (codes.shape[1] // 64) + k // 64
            of_row = n % 128 // 16 * 1024 + n % 8 * 128 + n % 16 // 8 * 16
            return 8192 * tile + of_row + k % 32 // 8 * 32 + k % 64 // 32 * 8 + k % 8

        low, high = placed(codes, place).view(-1, 2).T
        return (low | high << 4).byte().view(torch.int8).view(len(codes), -1)

    def pack_scale(self, scales, group_size):
        scales = scales.view(len(scales), -1)
        rows, groups = scales.shape

        def place(n, g):
            if group_size == 16:
                return (
                    (n // 128 * groups // 4 + g // 4) * 512 + n % 8 * 64 + n % 32 // 8 * 16 + n % 128 // 32 * 4 + g % 4
                )
            return (n // 128 * groups + g) * 128 + n % 128 // 16 * 16 + n % 8 // 2 * 4 + n % 16 // 8 * 2 + n % 2

        flat = placed(scales, place).to(torch.float8_e4m3fn if group_size == 16 else scales.dtype)
        return flat if group_size == -1 else flat.view(groups, rows)

    def pack_lowrank_weight(self, factor, down):
        length, rank = factor.shape[::-1] if down else factor.shape

        def place(a, b):
            along, r = (b, a) if down else (a, b)
            within = a % 8 * 32 + b % 8 // 2 * 8 + a % 16 // 8 * 4 + b % 16 // 8 * 2 + b % 2
            return (along // 16 * rank // 16 + r // 16) * 256 + within

        return placed(factor, place).view(length, rank)


def quantized(weight, kind, rank, packer, has_row_factors=False):
    """Returns a layer's tensors, and the matrix that Nunchaku's kernel multiplies by."""
    (rows, width), levels, is_fp4 = weight.shape, LEVELS[kind], kind != "int4"
    smooth = torch.randn(width).exp().bfloat16()
    left, sizes, right = torch.svd_lowrank(weight * smooth, rank)
    up, down = (left * sizes).bfloat16(), (right.T / smooth).bfloat16().contiguous()
    groups = ((weight - up.float() @ down.float()) * smooth).view(rows, -1, 16 if is_fp4 else 64)
    scales = groups.abs().amax(2, keepdim=True) / levels.max()
    tensors, factors = {}, torch.ones(())
    if is_fp4 and has_row_factors:
        factors = (scales.amax(1, keepdim=True) / 400).bfloat16()
        tensors["wcscales"] = packer.pack_scale(factors.flatten(), group_size=-1)
    elif is_fp4:
        factors = tensors["wtscale"] = (scales.max() / 400).bfloat16().view(1)
    scales = (scales / factors).to(torch.float8_e4m3fn if is_fp4 else torch.bfloat16).bfloat16()
    steps = scales.float() * factors.float()
    codes = ((groups / steps)[..., None] - levels).abs().argmin(-1)
    tensors |= {
        "qweight": packer.pack_weight(codes.flatten(1).int()),
        "wscales": packer.pack_scale(scales, group_size=groups.shape[2]),
        "smooth_factor": packer.pack_scale(smooth, group_size=-1),
        "smooth_factor_orig": torch.ones_like(smooth),
        "proj_up": packer.pack_lowrank_weight(up.contiguous(), down=False),
        "proj_down": packer.pack_lowrank_weight(down, down=True),
    }
    return tensors, (levels[codes] * steps).flatten(1) / smooth + up.float() @ down.float()


def nunchaku_file(transformer, kind, rank, packer=None, skip_refiners=False):
    """Returns a file's tensors and metadata, and the state dict that it stands for."""
    tensors, dense = dict(transformer.state_dict()), dict(transformer.state_dict())
    blocks = [name.removesuffix(".ffn_norm1.weight") for name in dense if name.endswith(".ffn_norm1.weight")]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for block in blocks:
            is_plain = skip_refiners and "refiner" in block
            for layer, parts in JOINED.items():
                if is_plain and layer.startswith("attention"):
                    continue
                names = [f"{block}.{part}.weight" for part in parts]
                weight = torch.cat([tensors.pop(name) for name in names])
                own = {"weight": weight}
                if not is_plain:
                    own, weight = quantized(weight, kind, rank, packer or Packer(), layer.endswith("qkv"))
                tensors |= {f"{block}.{layer}.{ending}": tensor for ending, tensor in own.items()}
                dense |= zip(names, (rows.clone() for rows in weight.chunk(len(names))), strict=True)
    of_values = {"dtype": kind, "scale_dtype": None, "group_size": 64 if kind == "int4" else 16}
    settings = {"method": "svdquant", "weight": of_values, "activation": of_values, "rank": rank}
    metadata = {"config": dict(transformer.config), "quantization_config": settings | {"skip_refiners": skip_refiners}}
    return tensors, metadata, dense


def save(path, tensors, metadata):
    save_file(tensors, path, {key: json.dumps(value) for key, value in metadata.items()})
    return path
