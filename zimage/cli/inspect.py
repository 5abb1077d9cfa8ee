"""`zimage inspect`"""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zimage.files import home_expanded, reading
from zimage.notices import printable
from zimage.pictures.metadata import other_metadata, read_metadata
from zimage.request.model import ModelSpec

if TYPE_CHECKING:
    from zimage.checkpoint.containers.stored import Stored

SIZES = ("layers", "dim", "head_dim", "ffn_dim", "widths", "places", "refining")


def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A picture, or a safetensors or GGUF file.")],
) -> None:
    with reading(file), home_expanded(file).open("rb") as stream:
        opening = stream.read(12)
    is_picture = opening.startswith((b"\x89PNG", b"\xff\xd8\xff")) or opening[8:] == b"WEBP" or opening[4:8] == b"ftyp"
    if is_picture:
        _picture(home_expanded(file))
    else:
        _weights(home_expanded(file))


def _picture(file: Path) -> None:
    image, text, record = read_metadata(file)
    print(printable(f"file      {file}: {image.format}, {image.width}x{image.height}"))
    if others := other_metadata(image):
        print(printable(f"also has  {', '.join(others)}"))
    if text or not others:
        print(printable(f"\n{text}" if text else "It has no metadata."))
    if record:
        print(printable(f"\n{json.dumps(record, indent=1, ensure_ascii=False)}"))


def _weights(file: Path) -> None:
    import torch

    from zimage.checkpoint.containers.headers import read_header
    from zimage.checkpoint.lora import keys
    from zimage.checkpoint.part import open_all
    from zimage.checkpoint.tokenizer.gguf_vocabulary import has_tokenizer
    from zimage.loading.planning import SLOTS, footprint
    from zimage.model.precision import Precision

    header = read_header(file)
    modules = {parsed[0] for parsed in map(keys.parse, header.tensors) if parsed}
    parts = [] if modules else open_all(file, header)
    print(printable(f"file      {file}: {header.container}, {_size(file.stat().st_size)}"))
    if modules:
        print(f"holds     a LoRA of {len(modules)} modules, for --lora. Merged into the weights, it takes no memory.")
    for part in parts:
        config = vars(part.config)
        sizes = footprint(part, Precision(torch.bfloat16))
        values = sum(tensor.count for tensor in part.tensors.values())
        types = Counter(map(_type, part.tensors.values()))
        tokenizer = ", with a tokenizer" if has_tokenizer(part.metadata) else ""
        flag = ModelSpec.settings()[part.kind.setting].as_flag.name
        print(f"\nholds     a {part.kind.title} of {values:,} values{tokenizer}, for {flag}")
        print("sizes     " + ", ".join(f"{name} {config[name]}" for name in SIZES if name in config))
        print(printable("tensors   " + ", ".join(f"{count} {name}" for name, count in types.most_common())))
        streamed = f", or {_size(sizes.fixed + SLOTS * sizes.largest_layer)} with its layers streamed"
        print(f"memory    {_size(sizes.total)} in 16 bits or as stored{streamed if sizes.layers else ''}")


def _type(tensor: "Stored") -> str:
    packing = tensor.packing
    if packing is None:
        return tensor.dtype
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
