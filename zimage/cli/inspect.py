"""`zimage inspect`"""

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zimage.errors import InputError
from zimage.files import home_expanded, reading
from zimage.notices import printable
from zimage.pictures.metadata import other_metadata, read_metadata
from zimage.pictures.other_tools.reading import is_graph_file, recipes_in_graph_file, recipes_of
from zimage.pictures.other_tools.recipe import Recipe
from zimage.request.dialects import SETTINGS, Dialect
from zimage.request.model import ModelSpec

if TYPE_CHECKING:
    from zimage.checkpoint.containers.stored import Stored

SIZES = ("layers", "dim", "head_dim", "ffn_dim", "widths", "places", "refining")


def inspect(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A picture, a ComfyUI graph, or a safetensors or GGUF file.")
    ],
) -> None:
    file = home_expanded(file)
    with reading(file, InputError), file.open("rb") as stream:
        opening = stream.read(12)
    is_picture = opening.startswith((b"\x89PNG", b"\xff\xd8\xff")) or opening[8:] == b"WEBP" or opening[4:8] == b"ftyp"
    if is_picture:
        _picture(file)
    elif is_graph_file(file):
        print(printable(f"file      {file}: JSON"))
        _recipes(recipes_in_graph_file(file))
    else:
        _weights(file)


def _picture(file: Path) -> None:
    image, text, record = metadata = read_metadata(file)
    print(printable(f"file      {file}: {image.format}, {image.width}x{image.height}"))
    if others := other_metadata(image):
        print(printable(f"also has  {', '.join(others)}"))
    if text:
        print(printable(f"\n{text}"))
    elif not (others or record):
        print("It has no metadata.")
    if record:
        print(printable(f"\n{json.dumps(record, indent=1, ensure_ascii=False)}"))
        return
    try:
        _recipes(recipes_of(metadata, "it"))
    except InputError as error:
        print(printable(f"\nFor --from, {error}."))


def _recipes(recipes: list[Recipe]) -> None:
    for recipe in recipes:
        print()
        for heading, text in _rows(recipe):
            if text:
                print(printable(f"{heading:10}{text}"))


def _rows(recipe: Recipe) -> list[tuple[str, str]]:
    """Returns another tool's settings, as our flags would give them."""
    settings = dict(recipe.settings)
    saver = f", in the node {recipe.saved_by}" if recipe.saved_by else ""
    rows = [("made by", recipe.tool + saver)]
    for heading, name in (("prompt", "prompt"), ("negative", "negative_prompt"), ("seed", "seed")):
        rows.append((heading, str(settings.pop(name, ""))))
    files = [_flag(name, file) for name, file in recipe.files.items()]
    files += [_flag("loras", str(lora)) for lora in recipe.loras]
    respell = Dialect.FLAGS.respell
    return [
        *rows,
        ("settings", " ".join(_flag(name, value) for name, value in settings.items())),
        ("files", " ".join(files)),
        ("modules", ", ".join(recipe.modules)),
        *(("needs", respell(f"`{name}`: {reason}")) for name, reason in recipe.needed.items()),
        *(("refused", respell(each.description)) for each in recipe.refused.values()),
        *(("differs", f"zimage cannot repeat {each}") for each in recipe.differences),
    ]


def _flag(setting: str, value: object) -> str:
    flag = SETTINGS[setting].as_flag
    if isinstance(value, bool):
        return flag.name if value else f"--no-{flag.name.removeprefix('--')}"
    return f"{flag.name} {shlex.quote(flag.typed(value))}"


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
