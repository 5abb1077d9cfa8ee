"""`zimage inspect`. Each kind of file gives its facts, for `--json`, and the same facts as lines of text."""

from pathlib import Path
from typing import Annotated

import typer

from zimage.cli import options
from zimage.cli.inspect.pictures import inspect_graph, inspect_picture
from zimage.cli.inspect.weights import inspect_weights
from zimage.cli.terminal import print_json, print_lines
from zimage.errors import InputError
from zimage.files import home_expanded, reading
from zimage.pictures.other_tools.reading import is_graph_file


def inspect(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A picture, a ComfyUI graph, or a safetensors or GGUF file.")
    ],
    as_json: options.AsJson = False,
) -> None:
    file = home_expanded(file)
    with reading(file, InputError), file.open("rb") as stream:
        opening = stream.read(12)
    is_picture = opening.startswith((b"\x89PNG", b"\xff\xd8\xff")) or opening[8:] == b"WEBP" or opening[4:8] == b"ftyp"
    if is_picture:
        facts, lines = inspect_picture(file)
    elif is_graph_file(file):
        facts, lines = inspect_graph(file)
    else:
        facts, lines = inspect_weights(file)
    if as_json:
        print_json({"file": str(file)} | facts)
    else:
        print_lines(lines)
