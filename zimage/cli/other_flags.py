"""stable-diffusion.cpp's flags that change no picture, and have nothing to do here. They are accepted and hidden."""

import functools
from typing import Annotated, Any

from typer import Option

from zimage.cli.options import Command, keyword, with_parameters
from zimage.request.kinds import Choice

SWITCHES = (
    *("-v", "--verbose", "--color", "--mmap", "--offload-to-cpu", "--vae-on-cpu", "--clip-on-cpu", "--control-net-cpu"),
    *("--fa", "--diffusion-fa", "--vae-tiling", "--vae-conv-direct", "--diffusion-conv-direct"),
)
WITH_VALUES = ("-t", "--threads", "--vae-tile-size", "--vae-tile-overlap", "--lora-apply-mode")
# Any other value of these would change the picture.
ONLY_VALUES = {"rng": (["--rng"], "cpu"), "mode": (["--mode", "-M"], "img_gen")}


def with_other_flags(command: Command) -> Command:
    hidden = [
        keyword("switches", Annotated[int | None, Option(*SWITCHES, count=True, hidden=True)]),
        keyword("with_values", Annotated[list[str] | None, Option(*WITH_VALUES, hidden=True)]),
        *(
            keyword(name, Annotated[str | None, Option(*flags, hidden=True)])
            for name, (flags, _) in ONLY_VALUES.items()
        ),
    ]

    @functools.wraps(command)
    def drop_and_run(**arguments: Any) -> None:
        typed = {parameter.name: arguments.pop(parameter.name) for parameter in hidden}
        for name, (flags, value) in ONLY_VALUES.items():
            Choice.of([value]).parse(flags[0], typed[name] or value)
        command(**arguments)

    return with_parameters(drop_and_run, hidden)
