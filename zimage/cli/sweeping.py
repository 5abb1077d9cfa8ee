"""`--sweep`: the same picture at each value of one or two settings."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from zimage.errors import InputError
from zimage.request.dialects import FIELDS
from zimage.request.inputs import LORA_STRENGTH
from zimage.request.kinds import shown
from zimage.request.request import Request

MAX_CELLS = 400


@dataclass(frozen=True)
class Axis:
    name: str
    values: list[str]

    @property
    def labels(self) -> list[str]:
        return [f"{self.name} {value}" for value in self.values]


def parse_sweeps(typed: Sequence[str]) -> list[Axis]:
    """Returns the grid's columns, and then any rows. Values that hold commas are parted by `|`."""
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


def swept(request: Request, axes: list[Axis]) -> list[Request]:
    """Returns the grid's requests, row by row."""
    changes = [_change(request, axis.name) for axis in reversed(axes)]
    requests = []
    for values in itertools.product(*(axis.values for axis in reversed(axes))):
        requests.append(request)
        for change, value in zip(changes, values, strict=True):
            requests[-1] = change(requests[-1], value)
    return requests


def _change(base: Request, name: str) -> Callable[[Request, str], Request]:
    if spelling := FIELDS.get(name.replace("-", "_")):
        return lambda request, value: request.overridden({spelling.setting.name: spelling.parse(value)})
    kind, _, wanted = name.partition(":")
    if kind != "lora":
        raise InputError(f"--sweep cannot change {shown(name)}; try lora, lora:NAME or one of {', '.join(FIELDS)}")
    chosen = [index for index, lora in enumerate(base.loras or ()) if wanted in ("", *lora.names)]
    if len(chosen) != 1:
        raise InputError(f"--sweep {name} fits {len(chosen)} of the LoRAs; give one with --lora, and sweep lora:NAME")

    def with_strength(request: Request, value: str) -> Request:
        loras = list(request.loras or ())
        loras[chosen[0]] = replace(loras[chosen[0]], strength=LORA_STRENGTH.parse("the strength", value))
        return replace(request, loras=tuple(loras))

    return with_strength
