"""stable-diffusion.cpp's flags that change no picture, and have nothing to do here. They are accepted and hidden."""

from typing import Any

from zimage.cli.options import Command, keyword, option, with_parameters
from zimage.request.kinds import Choice

SWITCHES = (
    *("-v", "--verbose", "--color", "--mmap", "--offload-to-cpu", "--vae-on-cpu", "--clip-on-cpu", "--control-net-cpu"),
    *("--fa", "--diffusion-fa", "--vae-tiling", "--vae-conv-direct", "--diffusion-conv-direct"),
    *("--stream-layers", "--eager-load", "--auto-fit"),
)
WITH_VALUES = (
    *("-t", "--threads", "--vae-tile-size", "--vae-relative-tile-size", "--vae-tile-overlap", "--lora-apply-mode"),
    *("--backend", "--params-backend", "--split-mode"),
)


def with_other_flags(command: Command) -> Command:
    def check_and_run(
        switches: bool, with_values: str | None, rng: str, sampler_rng: str, mode: str, **arguments: Any
    ) -> Any:
        # Any other value of these would change the picture.
        Choice.of(["cpu"]).parse("--rng", rng)
        Choice.of(["cpu"]).parse("--sampler-rng", sampler_rng)
        Choice.of(["img_gen"]).parse("--mode", mode)
        return command(**arguments)

    flags = [
        keyword("switches", bool, option(*SWITCHES, hidden=True), default=False),
        keyword("with_values", str | None, option(*WITH_VALUES, hidden=True)),
        keyword("rng", str, option("--rng", hidden=True), default="cpu"),
        keyword("sampler_rng", str, option("--sampler-rng", hidden=True), default="cpu"),
        keyword("mode", str, option("--mode", "-M", hidden=True), default="img_gen"),
    ]
    return with_parameters(check_and_run, command, flags)
