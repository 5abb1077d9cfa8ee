"""A LoRA file as deltas. Every key is applied, or the file is refused."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zimage.checkpoint.containers.headers import read_header
from zimage.checkpoint.containers.stored import BYTE_TYPES, FLOAT_TYPES, OpenFile
from zimage.checkpoint.lora import keys
from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.keys import Target
from zimage.checkpoint.part import Part, listed
from zimage.checkpoint.sources import read_json
from zimage.errors import CheckpointError
from zimage.files import file_hash

READABLE = {**FLOAT_TYPES, **{name: dtype for name, dtype in BYTE_TYPES.items() if dtype.is_floating_point}}
WHOLE_NUMBERS = {"I32": torch.int32, "I64": torch.int64}


@dataclass(frozen=True, eq=False)
class Lora:
    name: str
    sha256: str
    deltas: dict[str, list[Delta]]
    """By the name of the network's tensor."""


def read_lora(path: Path, transformer: Part) -> Lora:
    header = read_header(path)
    if not any(keys.parse(key) for key in header.tensors):
        some = f": it has {listed(list(header.tensors))}" if header.tensors else ""
        raise CheckpointError(f"{path} is not a LoRA{some}; give a whole model to `diffusion_model`")
    tensors = {}
    file = OpenFile(next(iter(header.tensors.values())).file)
    for key, stored in header.tensors.items():
        if stored.dtype not in READABLE | WHOLE_NUMBERS or not stored.count:
            raise CheckpointError(
                f"{path}: {key} is {list(stored.shape)} {stored.dtype}; use a LoRA in BF16, F16 or F32"
            )
        tensors[key] = file.values(stored).view((READABLE | WHOLE_NUMBERS)[stored.dtype]).view(stored.shape)
    try:
        own = dict(json.loads(header.metadata.get("lora_adapter_metadata", "{}")))
        settings = {key.removeprefix("transformer."): value for key, value in own.items()}
        if path.stem == "adapter_model" and path.with_name("adapter_config.json").exists():
            settings = read_json(path.with_name("adapter_config.json"))
        return Lora(path.name, file_hash(path), _deltas(tensors, settings, transformer))
    except (CheckpointError, ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path}: {error}") from None


def from_tensors(tensors: Mapping[str, Tensor], transformer: Part) -> Lora:
    own = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
    digest = hashlib.sha256()
    for tensor in own.values():
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return Lora("tensors", digest.hexdigest(), _deltas(own, {}, transformer))


def _deltas(tensors: dict[str, Tensor], settings: dict[str, Any], transformer: Part) -> dict[str, list[Delta]]:
    known = keys.targets(transformer)
    unplaced = []
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, role = keys.parse(key) or ("", "")
        name = f"{module}_{'bias' if role == 'diff_b' else 'weight'}"
        name = module if role == "diff" and module in known else name
        if name not in known or role in modules[name]:
            unplaced.append(key)
        elif not tensor.float().isfinite().all():
            raise CheckpointError(f"{key} has NaN or infinite values; download it again")
        else:
            modules[name][role] = tensor
    if unplaced:
        raise CheckpointError(
            f"Z-Image's transformer has no place for {listed(unplaced)}; it is a DoRA, a LoRA for the text encoder, or "
            "one for another model"
        )
    patterns = {
        f"_{key.lstrip('^').replace('.', '_')}_weight": a for key, a in (settings.get("alpha_pattern") or {}).items()
    }
    for pattern in patterns:
        if not any(f"_{name}".endswith(pattern) for name in modules):
            raise CheckpointError(f"its alpha_pattern names {pattern[1:-7]}, which is none of its modules")
    deltas = defaultdict(list)
    for name, roles in modules.items():
        if not _repeats_split_keys(name, modules):
            alphas = [alpha for pattern, alpha in patterns.items() if f"_{name}".endswith(pattern)]
            alpha = roles.pop("alpha").item() if "alpha" in roles else next(iter(alphas), settings.get("lora_alpha"))
            deltas[known[name].tensor].append(_delta(name, roles, known[name], alpha, bool(settings.get("use_rslora"))))
    return dict(deltas)


def _repeats_split_keys(name: str, modules: Mapping[str, object]) -> bool:
    """Some files hold each delta under both namings. As in diffusers, the hub's is the one that counts."""
    twins = {"qkv_weight": ["to_q_weight", "to_k_weight", "to_v_weight"], "out_weight": ["to_out_0_weight"]}
    block, _, ending = name.rpartition("_attention_")
    return ending in twins and all(f"{block}_attention_{twin}" in modules for twin in twins[ending])


def _delta(name: str, roles: dict[str, Tensor], target: Target, alpha: float | None, rank_stabilised: bool) -> Delta:
    shape, place = (target.rows, target.width), (target.first_row, target.rows)
    described = ", ".join(f"{role} {list(tensor.shape)}" for role, tensor in roles.items()) or "only an alpha"
    misfit = CheckpointError(
        f"{name.removesuffix('_weight')} has {described}, which do not make this model's {list(shape)}; the LoRA is "
        "incomplete, or for another model"
    )
    if roles.keys() in ({"diff"}, {"diff_b"}):
        (difference,) = roles.values()
        if [size for size in difference.shape if size > 1] != [size for size in shape if size > 1]:
            raise misfit
        return Delta("whole", (difference.reshape(shape),), 1, *place)
    if not roles or any(tensor.ndim != 2 for tensor in roles.values()):
        raise misfit
    if roles.keys() == {"up", "down"}:
        up = roles["up"]
        down = roles["down"]
        rank = len(roles["down"])
        if (len(up), down.shape[1]) != shape or up.shape[1] != rank:
            raise misfit
        scale = 1 if alpha is None else alpha / (math.sqrt(rank) if rank_stabilised else rank)
        return Delta("product", (up, down), scale, *place)
    sides = []
    scale = 1.0
    rest = dict(roles)
    for side in ("w1", "w2"):
        if side in rest:
            sides.append(rest.pop(side))
            continue
        a, b = rest.pop(f"{side}_a", None), rest.pop(f"{side}_b", None)
        if a is None or b is None or a.shape[1] != len(b):
            raise misfit
        sides.append(a.float() @ b.float())
        scale = 1 if alpha is None else alpha / len(b)  # With two whole sides, the stored alpha means nothing.
    if rest or tuple(a * b for a, b in zip(sides[0].shape, sides[1].shape, strict=True)) != shape:
        raise misfit
    return Delta("kronecker", tuple(sides), scale, *place)
