"""The `zimage` command. Each subcommand imports torch only after it has checked its arguments."""

import io
import sys
from typing import Annotated

import typer

from zimage import notices
from zimage.cli import bench, convert, generate, info, inspect, models, ops, options, serve, stop
from zimage.errors import ZImageError
from zimage.notices import tell
from zimage.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=options.GroupedCommand)(generate.generate)
app.command()(serve.serve)
app.command()(stop.stop)
app.command()(bench.bench)
app.command()(convert.convert)
app.command()(inspect.inspect)
app.command()(models.models)
app.command()(info.info)
app.add_typer(ops.app, name="ops")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"zimage {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Z-Image Turbo text-to-image on fused CUDA kernels."""


def main() -> None:
    notices.start_command()
    # Windows would give a pipe its ANSI code page, which lacks most names.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    arguments = sys.argv[1:]
    # stable-diffusion.cpp's command lines have no subcommand.
    if arguments and arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version"):
        arguments.insert(0, "generate")
    try:
        app(arguments, prog_name="zimage")
    except ZImageError as error:
        tell(f"error: {error}")
        sys.exit(1)
