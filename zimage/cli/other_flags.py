"""stable-diffusion.cpp's flags that change no picture, and have nothing to do here. They are accepted and hidden."""

import functools
from typing import Any

import click

from zimage.cli.options import Command
from zimage.request.kinds import Choice

SWITCHES = (
    *("-v", "--verbose", "--color", "--mmap", "--offload-to-cpu", "--vae-on-cpu", "--clip-on-cpu", "--control-net-cpu"),
    *("--fa", "--diffusion-fa", "--vae-tiling", "--vae-conv-direct", "--diffusion-conv-direct"),
)
WITH_VALUES = ("-t", "--threads", "--vae-tile-size", "--vae-tile-overlap", "--lora-apply-mode")


def with_other_flags(command: Command) -> Command:
    @click.option(*SWITCHES, "switches", count=True, hidden=True, expose_value=False)
    @click.option(*WITH_VALUES, "with_values", multiple=True, hidden=True, expose_value=False)
    @click.option("--rng", hidden=True)
    @click.option("--mode", "-M", hidden=True)
    @functools.wraps(command)
    def check_and_run(rng: str | None, mode: str | None, **arguments: Any) -> None:
        # Any other value of these would change the picture.
        Choice.of(["cpu"]).parse("--rng", rng or "cpu")
        Choice.of(["img_gen"]).parse("--mode", mode or "img_gen")
        command(**arguments)

    return check_and_run
