"""How another tool made a picture, in the terms of our settings."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zimage.errors import InputError
from zimage.request.inputs import LORA_STRENGTH
from zimage.request.kinds import MAX_SIZE, SIZE_MULTIPLE, shown
from zimage.request.lora_tags import split_tags
from zimage.request.request import Request

MAX_NAME_CHARACTERS = 300
MAX_LORAS = 100
# Each tool draws the noise that these add in its own way.
SAMPLERS_THAT_ADD_NOISE = ("euler_ancestral", "dpmpp_2m_sde", "er_sde", "twinflow")


class NamedLora(NamedTuple):
    name: str
    strength: float

    def __str__(self) -> str:
        return f"{self.name}:{self.strength:g}"


class Refusal(NamedTuple):
    description: str
    setting: str | None = None
    """The setting that it is a part of. A new value of that does away with it."""


@dataclass
class Recipe:
    tool: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Their values have been checked."""
    files: dict[str, str] = field(default_factory=dict)
    """The name of each of the model's files, by its setting."""
    modules: list[str] = field(default_factory=list)
    """The names of the text encoder and the VAE, if the tool does not say which is which."""
    loras: list[NamedLora] = field(default_factory=list)
    tag_count: int = 0
    """How many LoRAs the prompt named in tags."""
    size_from: str | None = None
    """The setting whose picture gives the width and the height."""
    needed: dict[str, str] = field(default_factory=dict)
    """The settings that the user must give, each with the reason."""
    refused: dict[str, Refusal] = field(default_factory=dict)
    """What zimage cannot do, by the name that `--without` takes."""
    differences: list[str] = field(default_factory=list)
    """What zimage cannot repeat, though it draws the same settings."""
    passed_over: set[str] = field(default_factory=set)
    """The names of the fields and nodes from which nothing is taken."""
    saved_by: str | None = None
    """The node that saved the picture, if it comes from a graph."""

    def request(self) -> Request:
        return Request(**self.settings)

    def set(self, name: str, typed: Any) -> None:
        """Reads a value as the setting's flag would. If zimage cannot take it, the user must give another."""
        spelling = replace(Request.settings()[name].as_flag, name="the recorded value")
        try:
            value = spelling.parse(typed)
        except InputError as error:
            self.need(name, str(error))
            return
        if value is None:
            self.need(name, "it was a random one, and is not recorded")
        else:
            self.settings[name] = value

    def need(self, name: str, reason: str) -> None:
        self.settings.pop(name, None)
        self.needed.setdefault(name, reason)

    def require(self, *names: str) -> None:
        """Our defaults never stand in for these settings."""
        for name in names:
            if name not in self.settings:
                self.need(name, "it is not recorded")

    def set_file(self, setting: str, name: Any) -> None:
        if _is_name(name):
            self.files[setting] = name
        else:
            self.need(setting, f"{shown(name)} is not the name of a file")

    def add_lora(self, name: Any, strength: Any) -> None:
        if len(self.loras) == MAX_LORAS:
            raise InputError(f"it names more than {MAX_LORAS} LoRAs")
        if not _is_name(name):
            self.need("loras", f"{shown(name)} is not the name of a LoRA")
            return
        try:
            lora = NamedLora(name, LORA_STRENGTH.parse(f"the strength of {shown(name)}", strength))
        except InputError as error:
            self.need("loras", str(error))
            return
        if lora.strength:
            self.loras.append(lora)

    def take_loras_from_prompt(self) -> None:
        if "prompt" in self.settings:
            self.settings["prompt"], strengths = split_tags(self.settings["prompt"])
            self.tag_count = len(strengths)
            for name, strength in strengths.items():
                self.add_lora(name, strength)

    def refuse(self, name: str, description: str, setting: str | None = None) -> None:
        self.refused.setdefault(name[:MAX_NAME_CHARACTERS], Refusal(description, setting))

    def differ(self, description: str) -> None:
        if description not in self.differences:
            self.differences.append(description)

    @property
    def uses_negative_prompt(self) -> bool:
        return self.settings.get("guidance") != 0 or "nag" in self.settings

    def finish(self) -> "Recipe":
        """Applies what holds for every tool."""
        self.require("prompt", "seed")
        if not self.uses_negative_prompt:
            self.settings.pop("negative_prompt", None)
        if self.request().lora_tags:  # The tool has taken no LoRA from any tag that is still there.
            self.settings["tags_as_words"] = True
        for name in ("sampler", "hires_sampler"):
            if self.settings.get(name) in SAMPLERS_THAT_ADD_NOISE:
                self.differ(f"the noise that its {self.settings[name]} adds at each step")
        sides = [self.settings.get(name, MAX_SIZE) for name in ("width", "height")]
        self.check_sides(*sides)
        if "width" in self.settings and "hires" in self.settings:
            self.check_sides(*(round(side * self.settings["hires"]) for side in sides))
        return self

    def check_sides(self, *sides: int) -> None:
        if any(side % SIZE_MULTIPLE for side in sides):
            self.differ(f"its noise for a size that is not a multiple of {SIZE_MULTIPLE}")


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()
