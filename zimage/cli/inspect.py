"""`zimage inspect`"""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from zimage.cli.terminal import printable

if TYPE_CHECKING:
    from zimage.checkpoint.stored import Stored

SIZES = ("layers", "dim", "head_dim", "ffn_dim", "widths")


def inspect(file: Annotated[Path, Argument(help="A safetensors or GGUF file.")]) -> None:
    """Say what a file of weights is, and how much memory it needs."""
    import torch

    from zimage.checkpoint import llama_cpp
    from zimage.checkpoint.part import open_all
    from zimage.loading.planning import SLOTS, footprint

    header, parts = open_all(file.expanduser())
    print(printable(f"file      {file}: {header.container}, {_size(file.expanduser().stat().st_size)}"))
    for part in parts:
        config, sizes = vars(part.config), footprint(part, torch.bfloat16)
        values = sum(tensor.count for tensor in part.tensors.values())
        types = Counter(map(_type, part.tensors.values()))
        tokenizer = ", with a tokenizer" * llama_cpp.has_tokenizer(part.metadata)
        print(f"\nholds     a {part.kind.title} of {values:,} values{tokenizer}, for {part.kind.flag}")
        print("sizes     " + ", ".join(f"{name} {config[name]}" for name in SIZES if name in config))
        print(printable("tensors   " + ", ".join(f"{count} {name}" for name, count in types.most_common())))
        streamed = f", or {_size(sizes.fixed + SLOTS * sizes.largest_layer)} with its layers streamed"
        print(f"memory    {_size(sizes.total)} in 16 bits or as stored{streamed * bool(sizes.layers)}")


def _type(tensor: "Stored") -> str:
    packing = tensor.packing
    if packing is None:
        return tensor.dtype
    name = "NVFP4" if packing.mode == "nvfp4" else "INT8" if packing.mode == "int8" else tensor.dtype
    return name + " scaled" * (packing.mode == "fp8" and bool(packing.scale)) + " rotated" * (packing.group > 1)


def _size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
