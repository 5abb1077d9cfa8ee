"""The Typer application, with one subcommand in each module."""

import importlib
import sys
from collections.abc import Collection
from typing import Annotated

import typer

from zimage import notices
from zimage.cli import options
from zimage.cli.terminal import print_lines
from zimage.cli.warm import client
from zimage.importing import importing
from zimage.version import __version__

# Each is the function, or the Typer group, in the module of its name.
COMMANDS = {
    "generate": "Draw pictures, 1024x1024 by default, and print their files' names.",
    "serve": "Keep the model warm behind the OpenAI images API, with a page to draw in.",
    "stop": "End the background process that --keep-warm left.",
    "comfyui": "Put zimage's node into ComfyUI.",
    "check": "Try the kernels and each inexact mode on this card and these weights, and print a report.",
    "bench": "Measure it/s, by default at 512x512 and 1024x1024, fused beside unfused.",
    "download": "Fetch and check a model ahead of time.",
    "convert": "Write the transformer as a quantised file.",
    "inspect": "Say how a picture was made, or what a file of weights is and how much memory it needs.",
    "models": "List the files in the models folder, by the flag that takes their names.",
    "info": "Say what runs on this machine, and why.",
    "ops": "Check, time and list the library's ops.",
}


def run(arguments: list[str]) -> None:
    notices.start_command()
    # A shell that asks for completions gives no arguments, and may need any command.
    with importing():
        command = typer.main.get_command(make_app(arguments[:1] or COMMANDS))
    command(arguments, prog_name="zimage")


def make_app(loaded: Collection[str] = COMMANDS) -> typer.Typer:
    """The commands that are not `loaded` are only listed, so a run imports no more than it needs."""
    app = options.make_typer(help="Z-Image Turbo text-to-image on fused CUDA kernels.", no_args_is_help=True)
    app.callback(result_callback=_draw)(_own_flags)
    for name, summary in COMMANDS.items():
        command = getattr(importlib.import_module(f"zimage.cli.{name}"), name) if name in loaded else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary, short_help=summary)
        else:
            cls = _serve_class() if name == "serve" and name in loaded else options.GroupedCommand
            app.command(name, cls=cls, help=summary, short_help=summary)(command)
    return app


def _serve_class() -> type[options.GroupedCommand]:
    from zimage.cli.serve_defaults import ServeCommand

    return ServeCommand


def _print_version(asked: bool) -> None:
    if asked:
        print_lines([f"zimage {__version__}"])
        raise typer.Exit


def _own_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """These flags come before any subcommand."""


def _draw(drawing: "client.Work | None", **_: object) -> None:
    """`generate` only translates its flags, and returns the work. The other commands return nothing."""
    if drawing:
        sys.exit(client.run(drawing))
