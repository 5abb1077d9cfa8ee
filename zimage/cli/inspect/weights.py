"""What a file of weights holds, and how much memory it needs."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zimage.request.model import ModelSpec

if TYPE_CHECKING:
    from zimage.checkpoint.containers.stored import Stored
    from zimage.checkpoint.part import Part

SIZES = ("layers", "dim", "head_dim", "ffn_dim", "widths", "places", "refining")


def inspect_weights(file: Path) -> tuple[dict[str, Any], list[str]]:
    from zimage.checkpoint.containers.headers import read_header
    from zimage.checkpoint.lora import keys
    from zimage.checkpoint.part import open_all

    header, size = read_header(file), file.stat().st_size
    modules = len({parsed[0] for parsed in map(keys.parse, header.tensors) if parsed})
    parts = [] if modules else list(map(_facts, open_all(file, header)))
    lines = [f"file      {file}: {header.container}, {_size(size)}"]
    if modules:
        lines.append(f"holds     a LoRA of {modules} modules, for --lora. Merged into the weights, it takes no memory.")
    for part in parts:
        lines += _lines(part)
    facts = {"kind": "weights", "format": header.container, "bytes": size, "lora_modules": modules, "parts": parts}
    return facts, lines


def _facts(part: "Part") -> dict[str, Any]:
    import torch

    from zimage.checkpoint.tokenizer.gguf_vocabulary import has_tokenizer
    from zimage.loading.planning import SLOTS, footprint
    from zimage.model.precision import Precision

    config = vars(part.config)
    sizes = footprint(part, Precision(torch.bfloat16))
    return {
        "part": part.kind.title,
        "setting": part.kind.setting,
        "values": sum(tensor.count for tensor in part.tensors.values()),
        "has_tokenizer": has_tokenizer(part.metadata),
        "sizes": {name: config[name] for name in SIZES if name in config},
        "tensors": dict(Counter(map(_type, part.tensors.values())).most_common()),
        "memory_bytes": sizes.total,
        "streamed_bytes": sizes.fixed + SLOTS * sizes.largest_layer if sizes.layers else None,
    }


def _lines(part: dict[str, Any]) -> list[str]:
    tokenizer = ", with a tokenizer" if part["has_tokenizer"] else ""
    flag = ModelSpec.settings()[part["setting"]].as_flag.name
    streamed = f", or {_size(part['streamed_bytes'])} with its layers streamed" if part["streamed_bytes"] else ""
    return [
        f"\nholds     a {part['part']} of {part['values']:,} values{tokenizer}, for {flag}",
        "sizes     " + ", ".join(f"{name} {size}" for name, size in part["sizes"].items()),
        "tensors   " + ", ".join(f"{count} {name}" for name, count in part["tensors"].items()),
        f"memory    {_size(part['memory_bytes'])} in 16 bits or as stored{streamed}",
    ]


def _type(tensor: "Stored") -> str:
    from zimage.checkpoint.containers.stored import SvdQuantLayout

    packing = tensor.packing
    if packing is None:
        return tensor.dtype
    if isinstance(layout := packing.low_bits, SvdQuantLayout):
        return f"Nunchaku {'FP4' if layout.is_fp4 else 'INT4'} of rank {layout.rank}"
    words = [tensor.dtype if packing.mode == "fp8" else packing.mode.upper()]
    if packing.low_bits or packing.block:
        words = [f"{packing.low_bits.bits}-bit" if packing.low_bits else "MXFP8"]
    elif packing.mode == "fp8" and packing.scale:
        words.append("scaled")
    if packing.group > 1:
        words.append("rotated")
    return " ".join(words)


def _size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
