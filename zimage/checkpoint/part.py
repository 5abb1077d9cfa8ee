"""One network's weights: found, and checked against the network, before any is read."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from zimage.checkpoint.containers import comfy, llama_cpp, nunchaku
from zimage.checkpoint.containers.headers import Header, read_header
from zimage.checkpoint.containers.in_memory import header_of
from zimage.checkpoint.containers.stored import FLOAT_TYPES, Stored
from zimage.checkpoint.part_kinds import PART_KINDS, TEXT_ENCODER, ConfigJson, PartKind, Tensors
from zimage.checkpoint.sources import Folder, Repository, read_json
from zimage.errors import CheckpointError
from zimage.model.precision import Precision
from zimage.model.weights import Provider, Weights

# Under this metadata key, a converted file keeps the values of config.json that its shapes do not show.
SETTINGS_KEY = "zimage.config"
# The endings of tensors' names that give away a format which we do not read.
OTHER_ENGINES = {
    "qweight": "GPTQ or AWQ",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "svd_up": "SDNQ",
    "zero_point": "SDNQ",
    "encoded_exponent": "DFloat11",
    "biases": "MLX",
    "_data": "Quanto",
    "_weight_qdata": "torchao",
}


@dataclass(frozen=True, eq=False)
class Part:
    kind: PartKind
    config: Any
    origin: str
    stored: dict[str, list[Stored]] | None = None
    """For each of the network's tensors, the stored ones that it is joined from. None stands for random weights."""
    tensors: Tensors = field(default_factory=Tensors)
    """All of the part's stored tensors, used or not, by their names in the file."""
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the network's own tensors."""
        shapes = _Shapes()
        self.kind.network(self.config, Weights(shapes, torch.device("meta"), Precision(torch.float32)))
        return shapes

    @property
    def modes(self) -> set[str]:
        return {tensor.packing.mode for tensor in self.tensors.values() if tensor.packing}


class _Shapes(dict[str, tuple[int, ...]]):
    """A provider that records the shapes that a network asks for, and gives it tensors with no memory."""

    def tensor(self, name: str, shape: tuple[int, ...], _: object) -> Any:
        self[name] = shape
        return torch.empty(shape, device="meta")

    projection = table = tensor

    def layer(self, name: str, build: Callable[[Provider], Any]) -> Any:
        return build(self)


@dataclass(frozen=True)
class Listing:
    """Which files of a source hold a part. Listing comes first, so that one download can state the whole size."""

    kind: PartKind
    source: Repository
    files: list[str]
    settings: ConfigJson

    def open(self) -> Part:
        paths = [path.absolute() for path in self.source.all(self.files)]
        origin = str(paths[0] if len(paths) == 1 else paths[0].parent)
        headers = [read_header(path) for path in paths]
        header = replace(headers[0], tensors={name: each for one in headers for name, each in one.tensors.items()})
        return _part_of(self.kind, header, self.settings, origin)


def part_in_memory(kind: PartKind, tensors: Mapping[str, torch.Tensor], config_json: ConfigJson) -> Part:
    return _part_of(kind, header_of(tensors), config_json, "the model in memory")


def _part_of(kind: PartKind, header: Header, config_json: ConfigJson, origin: str) -> Part:
    try:
        stored, settings = tensors_and_config(header)
        _refuse_other_engines(stored)
        prefix, mine = _select(kind, stored)
        tensors = Tensors(
            comfy.with_scales_attached(header, mine, prefix) if header.container == "safetensors" else mine
        )
        config = kind.config(tensors, settings | config_json)
        return replace(checked_part(kind, tensors, config, origin), metadata=header.metadata)
    except CheckpointError as error:
        raise CheckpointError(f"{origin}: {error}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{origin}: its settings have a bad value ({error}); download it again") from error


def tensors_and_config(header: Header) -> tuple[dict[str, Stored], ConfigJson]:
    """Returns the tensors under the names that `names.py` knows, and any values of config.json in the header."""
    if llama_cpp.is_llama_cpp(header):
        return llama_cpp.in_transformers_terms(header)
    if nunchaku.is_nunchaku(header):
        return nunchaku.in_diffusers_terms(header)
    return header.tensors, json.loads(header.metadata.get(SETTINGS_KEY, "{}"))


def open_all(path: Path, header: Header) -> list[Part]:
    """Returns every part that one file holds."""
    names = [TEXT_ENCODER.markers[0]] if llama_cpp.is_llama_cpp(header) else header.tensors
    if not (kinds := [kind for kind in PART_KINDS if kind.prefix_in(names) is not None]):
        some = f", such as {next(iter(names))}" if names else ""
        raise CheckpointError(f"{path} is {header.container} with {len(names)} tensors{some}, but no part of Z-Image")
    return [list_named(kind, path).open() for kind in kinds]


def list_named(kind: PartKind, path: Path) -> Listing:
    """Lists a single file, or the part's own folder."""
    if path.is_dir():
        return list_folder(kind, Folder(path), kind.folder if (path / kind.folder).is_dir() else "")
    return Listing(kind, Folder(path.parent), [path.name], {})


def list_folder(kind: PartKind, source: Repository, folder: str) -> Listing:
    def inside(name: str) -> str:
        return str(PurePosixPath(folder, name))

    config = source.first(inside("config.json"))
    weights = inside(f"{kind.stem}.safetensors")
    if config is None:
        raise CheckpointError(
            f"{source} has no {inside('config.json')}; "
            f"name a model in diffusers' layout, or this part with `{kind.setting}`"
        )
    settings = read_json(config)
    index = None if config.with_name(f"{kind.stem}.safetensors").exists() else source.first(f"{weights}.index.json")
    if index is None:
        return Listing(kind, source, [weights], settings)
    try:
        # A shard that holds only the text encoder's last layer is not downloaded.
        running = int(settings.get("num_hidden_layers", 0)) - 1
        shards = read_json(index)["weight_map"].items()
        needed = {shard for name, shard in shards if not kind.is_unused(name.removeprefix("model."), running)}
        files = [inside(PurePosixPath(shard).name) for shard in sorted(needed)]
        return Listing(kind, source, files or [weights], settings)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{index} is not an index of shards ({error!r}); download it again") from error


def _refuse_other_engines(stored: dict[str, Stored]) -> None:
    if engine := _other_engine(stored):
        raise CheckpointError(
            f"it is quantised for {engine}, which zimage does not read; use a BF16, ComfyUI, GGUF or Nunchaku file"
        )


def _other_engine(stored: dict[str, Stored]) -> str | None:
    endings = {name.rpartition(".")[2] for name in stored}
    for ending, engine in OTHER_ENGINES.items():
        if ending in endings:
            return engine
    # SDNQ's eight-bit kinds have only a `scale` beside each weight. A norm of that name has no weight beside it.
    scaled = (name.removesuffix(".scale") for name in stored if name.endswith(".scale"))
    return "SDNQ" if any(f"{layer}.weight" in stored for layer in scaled) else None


def _select(kind: PartKind, stored: dict[str, Stored]) -> tuple[str, dict[str, Stored]]:
    """Returns this part's prefix in the file, and its tensors without that prefix."""
    prefixes = {other: prefix for other in PART_KINDS if (prefix := other.prefix_in(stored)) is not None}
    if kind not in prefixes:
        if prefixes:
            other = next(iter(prefixes))
            raise CheckpointError(
                f"this is a {other.title}, but `{kind.setting}` takes a {kind.title}; give it to `{other.setting}`"
            )
        if any(re.search(r"\.(lora_(A|down)|lokr_w1|hada_w1)", name) for name in stored):
            raise CheckpointError(f"this is a LoRA, but `{kind.setting}` takes a {kind.title}; give it to `loras`")
        raise CheckpointError(
            f"this is not Z-Image's {kind.title}: it has no tensor {kind.markers[0]}; check `{kind.setting}`"
        )
    own = prefixes.pop(kind)
    # In an all-in-one file, a tensor belongs to the part with the longest prefix that fits.
    foreign = tuple(prefix for prefix in prefixes.values() if len(prefix) > len(own))
    mine = (name for name in stored if name.startswith(own) and not name.startswith(foreign))
    return own, {name.removeprefix(own): stored[name] for name in mine}


def checked_part(kind: PartKind, tensors: Tensors, config: Any, origin: str) -> Part:
    """Returns the part, unless a tensor is missing, left over, or of the wrong type or shape."""
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOAT_TYPES and not tensor.packing and not kind.is_unused(name):
            raise CheckpointError(
                f"the tensor {name} is {tensor.dtype}, which zimage does not read, or its layer's settings are "
                "missing; models/README.md lists the formats"
            )
    table = kind.names(tensors, config)
    wanted = Part(kind, config, origin).shapes
    needed = [name for own in wanted for name in table[own]]
    if missing := [name for name in needed if name not in tensors]:
        raise CheckpointError(
            f"it lacks {describe_tensors(missing)}; the weights are incomplete, so download them again"
        )
    for own, shape in wanted.items():
        _check_shapes({name: tensors[name].shape for name in table[own]}, shape)
    layers = getattr(config, "layers", -1)
    if extra := [name for name in sorted(tensors.keys() - set(needed)) if not kind.is_unused(name, layers)]:
        raise CheckpointError(
            f"Z-Image's {kind.title} has no place for {describe_tensors(extra)}; use a plain checkpoint of it"
        )
    return Part(kind, config, origin, {own: [tensors[name] for name in table[own]] for own in wanted}, tensors)


def _check_shapes(shapes: dict[str, tuple[int, ...]], wanted: tuple[int, ...]) -> None:
    """Axes of 1 do not count: pad tokens and 1x1 filters are stored both with and without them."""
    row = wanted[1:] if len(wanted) < 4 else (wanted[3], wanted[1], wanted[2])  # Filters are stored channels-first.
    for name, shape in shapes.items():
        stored_row = shape[1:] if row else _squeezed(shape)[1:]
        if _squeezed(stored_row) != _squeezed(row):
            raise CheckpointError(
                f"the tensor {name} is {list(shape)}, but its rows must be {list(row)}; it is from another model"
            )
    if (count := sum(map(math.prod, shapes.values()))) != math.prod(wanted):
        sizes = list(shapes.values())
        rarest_first = sorted(shapes, key=lambda name: sizes.count(shapes[name]))  # That is likely the wrong one.
        described = describe_tensors([f"{name} {list(shapes[name])}" for name in rarest_first])
        raise CheckpointError(
            f"{math.prod(wanted):,} values are needed, not {count:,}, in {described}; it is from another model"
        )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def describe_tensors(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f"the tensor{'s' if len(names) > 1 else ''} {', '.join(names[:4])}{more}"
