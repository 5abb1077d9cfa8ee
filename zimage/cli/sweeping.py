"""`--sweep`: the same picture at each value of one or two settings."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from zimage.errors import InputError
from zimage.notices import tell
from zimage.request.dialects import FIELDS
from zimage.request.inputs import LORA_STRENGTH
from zimage.request.kinds import shown
from zimage.request.request import REPLACES, Request
from zimage.request.settings import Spelling

MAX_CELLS = 400


@dataclass(frozen=True)
class Axis:
    name: str
    values: list[str]

    @property
    def labels(self) -> list[str]:
        return [f"{self.name} {value}" for value in self.values]


def parse_sweeps(typed: Sequence[str]) -> list[Axis]:
    """Returns the grid's columns, and then any rows. If the values contain commas, `|` separates them."""
    axes = []
    for text in typed:
        name, _, values = text.partition("=")
        parts = [value.strip() for value in values.split("|" if "|" in values else ",")]
        if not all(parts):
            raise InputError(f"--sweep {shown(text)} is not SETTING=VALUE,VALUE, such as steps=4,8,12")
        axes.append(Axis(name.strip().removeprefix("--"), parts))
    if len(axes) > 2 or math.prod(len(axis.values) for axis in axes) > MAX_CELLS:
        raise InputError(f"a grid has at most two --sweep flags and {MAX_CELLS} pictures; leave some out")
    if len({axis.name.replace("-", "_") for axis in axes}) < len(axes):
        raise InputError(f"--sweep names {axes[0].name} twice; join the values")
    return axes


def swept(request: Request, axes: list[Axis], complete: Callable[[Request], Request]) -> list[Request]:
    """Returns the grid's requests, row by row. `complete` gives each its defaults and its LoRAs' files."""
    _tell_of_replaced_settings(request, axes)
    axes = axes[::-1]
    requests = []
    for values in itertools.product(*(axis.values for axis in axes)):
        typed = {axis.name: value for axis, value in zip(axes, values, strict=True)}
        cell = request
        for name, value in typed.items():
            if spelling := _spelling(name):
                cell = cell.overridden({spelling.setting.name: spelling.parse(value)})
        # A swept seed of -1 asks for a random one, and a swept prompt may have LoRA tags.
        cell = complete(replace(cell, seed=request.seed) if cell.seed is None else cell)
        for name, value in typed.items():
            if not _spelling(name):
                cell = _with_lora_strength(cell, name, value)
        requests.append(cell)
    return requests


def swept_settings(axes: list[Axis]) -> set[str]:
    return {spelling.setting.name for axis in axes if (spelling := _spelling(axis.name))}


def _spelling(name: str) -> Spelling | None:
    """Returns None for the strength of a LoRA."""
    if name.partition(":")[0] == "lora":
        return None
    if spelling := FIELDS.get(name.replace("-", "_")):
        return spelling
    raise InputError(f"--sweep cannot change {shown(name)}; try lora, lora:NAME or one of {', '.join(FIELDS)}")


def _tell_of_replaced_settings(request: Request, axes: list[Axis]) -> None:
    for axis in axes:
        spelling = _spelling(axis.name)
        for replaced in REPLACES.get(spelling.setting.name, ()) if spelling else ():
            if getattr(request, replaced) is not None:
                tell(f"`{replaced}` has no effect, since --sweep {axis.name} takes its place.")


def _with_lora_strength(request: Request, axis_name: str, value: str) -> Request:
    loras, wanted = list(request.loras or ()), axis_name.partition(":")[2]
    chosen = [index for index, lora in enumerate(loras) if not wanted or wanted in lora.names]
    if len(chosen) != 1:
        raise InputError(
            f"--sweep {axis_name} fits {len(chosen)} of the LoRAs; give one with --lora, and sweep lora:NAME"
        )
    loras[chosen[0]] = replace(loras[chosen[0]], strength=LORA_STRENGTH.parse("the strength", value))
    return replace(request, loras=tuple(loras))
