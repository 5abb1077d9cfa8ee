"""The `zimage` command. Each subcommand imports torch only after it has checked its arguments."""

import importlib
import io
import sys
from collections.abc import Collection

import click

from zimage.errors import ZImageError
from zimage.importing import importing
from zimage.version import __version__

# Each is the command, or the group, in the module of its name.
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
INTERRUPTED = 130


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would give it the status of any failure.
            ctx.exit(INTERRUPTED)
        except click.UsageError as error:  # It may quote an argument, such as a file's name.
            from zimage.notices import printable

            error.message = printable(error.message)  # type: ignore[misc]
            raise

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def make_app(loaded: Collection[str] = COMMANDS) -> click.Group:
    """The commands that are not `loaded` are only listed, so a run imports no more than it needs."""
    app = Commands(
        help="Z-Image Turbo text-to-image on fused CUDA kernels.",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, summary in COMMANDS.items():
        command = click.Command(name)
        if name in loaded:
            command = getattr(importlib.import_module(f"zimage.cli.{name}"), name)
        command.help = command.short_help = summary
        app.add_command(command, name)
    return click.version_option(__version__, message="zimage %(version)s", help="Print the version.")(app)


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
