"""The `zimage` command. Each subcommand imports torch only after it has checked its arguments."""

import io
import os
import sys

from zimage.cli.warm import client
from zimage.errors import ZImageError
from zimage.importing import importing

INTERRUPTED = 130
OWN_FLAGS = ("-h", "--help", "--version", "--install-completion", "--show-completion")


def main() -> None:
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # The shell has closed it.
            setattr(sys, stream, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115, PTH123
    # Windows would give a pipe its ANSI code page, which lacks most names.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    arguments = sys.argv[1:]
    # stable-diffusion.cpp's command lines have no subcommand.
    if arguments and arguments[0].startswith("-") and arguments[0] not in OWN_FLAGS:
        arguments.insert(0, "generate")
    try:
        # A warm process has the parser loaded, which takes longer to import than all the rest of the command.
        if arguments[:1] == ["generate"] and (status := client.hand_over(arguments[1:])) is not None:
            sys.exit(status)
        with importing():
            from zimage.cli.app import run
        run(arguments)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except ZImageError as error:
        from zimage.notices import tell

        tell(f"error: {error}")
        sys.exit(error.exit_status)
