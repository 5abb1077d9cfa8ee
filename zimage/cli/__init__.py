"""The `zimage` command. Each subcommand imports torch only after it has checked its arguments."""

import importlib
import io
import sys
from collections.abc import Collection
from typing import Annotated

import typer

from zimage.errors import ZImageError
from zimage.importing import importing
from zimage.version import __version__

# Each is the function, or the group, in the module of its name.
COMMANDS = {
    "generate": "Draw pictures, 1024x1024 by default, and print their files' names.",
    "serve": "Keep the model warm behind the OpenAI images API, with a page to draw in.",
    "stop": "End the background process that --keep-warm left.",
    "bench": "Measure it/s, by default at 512x512 and 1024x1024, fused beside unfused.",
    "convert": "Write the transformer as a quantised file.",
    "inspect": "Say how a picture was made, or what a file of weights is and how much memory it needs.",
    "models": "List the files in the models folder, by the flag that takes their names.",
    "info": "Say what runs on this machine, and why.",
    "ops": "Check, time and list the library's ops.",
}


def make_app(loaded: Collection[str] = COMMANDS) -> typer.Typer:
    """The commands that are not `loaded` are only listed, so a run imports no more than it needs."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"zimage.cli.{name}") if name in loaded else None
        if group := getattr(module, "app", None):
            app.add_typer(group, name=name, help=summary)
        else:
            app.command(name, help=summary, cls=getattr(module, "COMMAND_CLASS", None))(getattr(module, name, _root))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"zimage {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Z-Image Turbo text-to-image on fused CUDA kernels."""


def main() -> None:
    # Windows would give a pipe its ANSI code page, which lacks most names.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        make_app([])(arguments, prog_name="zimage")
    if arguments[0].startswith("-"):  # stable-diffusion.cpp's command lines have no subcommand.
        arguments.insert(0, "generate")
    from zimage import notices

    notices.start_command()
    try:
        with importing():
            app = make_app(arguments[:1])
        app(arguments, prog_name="zimage")
    except ZImageError as error:
        notices.tell(f"error: {error}")
        sys.exit(1)
