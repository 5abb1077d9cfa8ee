"""Reads a LoRA file into deltas. Every key is applied, or the file is refused."""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zimage.checkpoint.containers.headers import read_header
from zimage.checkpoint.containers.stored import BYTE_TYPES, FLOAT_TYPES, Stored
from zimage.checkpoint.lora import keys
from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.keys import TargetRows
from zimage.checkpoint.lora.scaling import Scaling
from zimage.checkpoint.part import Part, describe_tensors
from zimage.checkpoint.reader import Reader
from zimage.errors import CheckpointError
from zimage.host_memory import host_bytes

READABLE = {**FLOAT_TYPES, **{name: dtype for name, dtype in BYTE_TYPES.items() if dtype.is_floating_point}}
WHOLE_NUMBERS = {"I32": torch.int32, "I64": torch.int64}


@dataclass(frozen=True, eq=False)
class Lora:
    name: str
    deltas: dict[str, list[Delta]]
    """The changes to each of the network's tensors, by its name."""
    hashing: Future[str] | None = None
    """Only a picture's record needs the hash, so it is made while the picture is drawn."""
    content: Tensor | None = None
    """The bytes of its file, of which the factors are views."""

    @property
    def sha256(self) -> str:
        return self.hashing.result() if self.hashing else ""

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(factor.nbytes for own in self.deltas.values() for delta in own for factor in delta.factors)


def read_lora(path: Path, transformer: Part) -> Lora:
    header = read_header(path)
    if not any(keys.parse(key) for key in header.tensors):
        some = f": it has {describe_tensors(list(header.tensors))}" if header.tensors else ""
        raise CheckpointError(f"{path} is not a LoRA{some}; give a whole model to `diffusion_model`")
    for key, stored in header.tensors.items():
        if stored.dtype not in READABLE | WHOLE_NUMBERS or not stored.count:
            raise CheckpointError(
                f"{path}: {key} is {list(stored.shape)} {stored.dtype}; use a LoRA in BF16, F16 or F32"
            )
    some_tensor = next(iter(header.tensors.values()))
    size = some_tensor.file.size  # type: ignore[attr-defined]
    content = host_bytes(size)
    with Reader(content.device) as reader:
        reader.read([replace(some_tensor, dtype="U8", shape=(size,), start=0, end=size, packing=None)], content)
    tensors = {key: _values(content, stored).view(stored.shape) for key, stored in header.tensors.items()}
    is_finite = all(map(_is_finite, _runs_of_one_type(header.tensors.values(), content)))
    try:
        deltas = _deltas(tensors, Scaling.of_file(path, header.metadata), transformer, is_finite)
        return Lora(path.name, deltas, _start_hashing([content]), content)
    except (CheckpointError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{path}: {error}") from None


def from_tensors(tensors: Mapping[str, Tensor], transformer: Part) -> Lora:
    own = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
    return Lora("tensors", _deltas(own, Scaling(), transformer), _start_hashing(own.values()))


def _start_hashing(tensors: Iterable[Tensor]) -> Future[str]:
    def sha256() -> str:
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    thread = ThreadPoolExecutor(1, "zimage-hash")
    hashing = thread.submit(sha256)
    thread.shutdown(wait=False)
    return hashing


def _values(content: Tensor, stored: Stored) -> Tensor:
    data, dtype = content[stored.start : stored.end], (READABLE | WHOLE_NUMBERS)[stored.dtype]
    return (data.clone() if stored.start % dtype.itemsize else data).view(dtype)


def _runs_of_one_type(tensors: Iterable[Stored], content: Tensor) -> list[Tensor]:
    """Joins neighbouring tensors, since a few long runs are quicker to check than hundreds of short ones."""
    runs: list[Stored] = []
    for stored in sorted(tensors, key=lambda stored: stored.start):
        if runs and (runs[-1].dtype, runs[-1].end) == (stored.dtype, stored.start):
            runs[-1] = replace(runs[-1], end=stored.end)
        else:
            runs.append(stored)
    return [_values(content, run) for run in runs]


def _is_finite(tensor: Tensor) -> bool:
    """Any NaN or infinity reaches the sum, which is far quicker to find. Only an overflow needs the second look."""
    values = tensor.float() if tensor.itemsize == 1 else tensor
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())


def _deltas(
    tensors: dict[str, Tensor], scaling: Scaling, transformer: Part, known_finite: bool = False
) -> dict[str, list[Delta]]:
    known = keys.targets(transformer)
    parsed = {key: keys.parse(key) or ("", "") for key in tensors}
    zero_modules = {
        module
        for key, (module, role) in parsed.items()
        if role in ("up", "down") and f"{module}_weight" not in known and not tensors[key].float().any()
    }
    unplaced = []
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, role = parsed[key]
        if role == "diff" and module in known:  # A pad token has no "weight" in its name.
            name = module
        else:
            name = f"{module}_bias" if role == "diff_b" else f"{module}_weight"
        if name not in known:
            # A LoRA that was extracted from two checkpoints also has zeros for whatever did not differ, such as the
            # text encoder, and a norm that the model never runs.
            is_zero = module in zero_modules or (role.startswith("diff") and not tensor.float().any())
            if not is_zero and module != "norm_final":
                unplaced.append(key)
        elif role in modules[name]:
            unplaced.append(key)
        elif role != "alpha" and not (known_finite or _is_finite(tensor)):
            raise CheckpointError(f"{key} has NaN or infinite values; download it again")
        else:
            modules[name][role] = tensor
    if unplaced or not modules:
        raise CheckpointError(
            f"Z-Image's transformer has no place for {describe_tensors(unplaced or list(tensors))}; "
            "it is a LoRA for the text encoder, or one for another model"
        )
    scaling.check_patterns(modules)
    deltas = defaultdict(list)
    for name, roles in modules.items():
        if not _repeats_split_keys(name, modules):
            deltas[known[name].tensor].append(make_delta(name, roles, known[name], scaling))
    return dict(deltas)


def _repeats_split_keys(name: str, modules: Mapping[str, object]) -> bool:
    """Some files hold each delta under both namings. As in diffusers, the hub's is the one that counts."""
    twins = {"qkv_weight": ["to_q_weight", "to_k_weight", "to_v_weight"], "out_weight": ["to_out_0_weight"]}
    block, _, ending = name.rpartition("_attention_")
    return ending in twins and all(f"{block}_attention_{twin}" in modules for twin in twins[ending])


def make_delta(name: str, roles: dict[str, Tensor], target: TargetRows, scaling: Scaling) -> Delta:
    shape = target.rows, target.width
    described = ", ".join(f"{role} {list(tensor.shape)}" for role, tensor in roles.items())
    factors = dict(roles)
    alpha, magnitude = factors.pop("alpha", None), factors.pop("magnitude", None)
    if magnitude is not None and magnitude.ndim == 1:
        magnitude = magnitude[:, None]
    form = _form(factors, shape)
    lengths_fit = magnitude is None or magnitude.shape in ((target.rows, 1), (1, target.width))
    if form is None or not lengths_fit or (alpha is not None and alpha.numel() != 1):
        raise CheckpointError(
            f"{name.removesuffix('_weight')} has {described}, which do not fit this model's {list(shape)}; the LoRA "
            "is incomplete, or for another model"
        )
    kind, tensors, rank = form
    scale = 1 if kind == "whole" else scaling.factor(name, None if alpha is None else alpha.float().item(), rank)
    return Delta(kind, tensors, scale, target.first_row, target.rows, magnitude)


def _form(factors: dict[str, Tensor], shape: tuple[int, int]) -> tuple[Any, tuple[Tensor, ...], int | None] | None:
    """Returns the kind of delta that the tensors make, its factors and its rank, or None if they make none."""
    if factors.keys() in ({"diff"}, {"diff_b"}):
        (difference,) = factors.values()
        fits = [size for size in difference.shape if size > 1] == [size for size in shape if size > 1]
        return ("whole", (difference.reshape(shape),), None) if fits else None
    if any(tensor.ndim != 2 for tensor in factors.values()):
        return None
    for kind, names in (("product", ("up", "down")), ("hadamard", ("hada1_a", "hada1_b", "hada2_a", "hada2_b"))):
        if factors.keys() == set(names):
            tensors = tuple(factors[name] for name in names)
            pairs = zip(tensors[::2], tensors[1::2], strict=True)
            fits = all((len(up), down.shape[1]) == shape and up.shape[1] == len(down) for up, down in pairs)
            return (kind, tensors, len(tensors[1])) if fits else None
    # What is left must be a LoKr. Each of its two sides is stored whole, or as two factors of low rank.
    sides, rank = [], None
    for side in ("w1", "w2"):
        if side in factors:
            sides.append(factors.pop(side))
            continue
        a, b = factors.pop(f"{side}_a", None), factors.pop(f"{side}_b", None)
        if a is None or b is None or a.shape[1] != len(b) or len(a) > shape[0] or b.shape[1] > shape[1]:
            return None
        sides.append(a.float() @ b.float())
        rank = len(b)
    fits = not factors and tuple(a * b for a, b in zip(sides[0].shape, sides[1].shape, strict=True)) == shape
    return ("kronecker", tuple(sides), rank) if fits else None
