"""`zimage comfyui`"""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from zimage.cli import options
from zimage.cli.terminal import print_lines
from zimage.files import home_expanded
from zimage.hosts.comfyui import installing
from zimage.notices import tell

comfyui = options.make_typer(no_args_is_help=True)


@comfyui.command()
def install(folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder that ComfyUI is in.")]) -> None:
    """Put the node and an example workflow into custom_nodes."""
    print_lines([str(installing.install(home_expanded(folder)))])
    if not importlib.util.find_spec("torchsde"):  # Every ComfyUI needs this, and zimage does not.
        tell(f"ComfyUI does not seem to run on {sys.executable}. Install zimage for its own Python too.")
    tell('Restart ComfyUI, and put "Accelerate Z-Image (zimage)" between the model\'s loader and the sampler.')
