"""The flags that go with `--from`, and what they do to the settings that a picture names."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zimage.cli.defaults import with_defaults
from zimage.errors import InputError
from zimage.request.dialects import SETTINGS
from zimage.request.folders import NamedFiles
from zimage.request.kinds import shown
from zimage.request.model import ModelSpec
from zimage.request.request import Request


@dataclass(frozen=True)
class Flags:
    request: Request = field(default_factory=Request)
    spec: ModelSpec = field(default_factory=ModelSpec)
    loras: NamedFiles = field(default_factory=lambda: NamedFiles("loras"))
    without: Sequence[str] = ()
    varied: Collection[str] = ()
    """The settings that a sweep or a file of prompts gives later."""

    def gives(self, setting: str | None) -> bool:
        is_part_of_model = setting in ("diffusion_model", "llm", "vae") and self.spec.model is not None
        return is_part_of_model or setting in {*self.request.given(), *self.spec.given(), *self.varied}


def plain(name: str) -> str:
    """`--without` takes a name in any case, and as a flag."""
    return name.removeprefix("--").lower().replace("-", "_")


def dropped_settings(without: Sequence[str], recorded: Collection[str]) -> set[str]:
    """Returns the settings that these names drop, with whatever means nothing without them."""
    settings = {
        plain(spelled): each.name for each in SETTINGS.values() for spelled in (each.flag, each.argument, each.label)
    }
    keys = {plain(key): key for key in recorded}
    dropped = set()
    for name in without:
        key = keys.get(settings.get(plain(name), plain(name)))
        if key is None:
            raise InputError(f"--without {shown(name)} is nothing that the picture was made with; see zimage inspect")
        dropped.add(key)
    for name, each in SETTINGS.items():
        if each.needs in dropped:
            dropped.add(name)
    if "strength" in dropped:
        dropped.add("denoise")
    if "control_image" in dropped:
        dropped |= {"control_net", "control_weights"}
    return dropped


def with_files(flags: Flags, names: dict[str, str], own_model: bool = False) -> tuple[ModelSpec, list[str]]:
    """Returns the model, with the files that a picture names, and a line for each that was not found."""
    spec = with_defaults(flags.spec, control="control_net" in names, own_model=own_model, finds_files=False)
    missing = []
    for setting, name in names.items():
        if flags.gives(setting):
            continue
        if file := NamedFiles.within(spec.models_dir, setting).search(name):
            spec = replace(spec, **{setting: file})  # type: ignore[arg-type]
        elif not is_default_file(spec, setting, name):
            missing.append(f"`{setting}` {name}")
    return spec, missing


def is_default_file(spec: ModelSpec, setting: str, name: str) -> bool:
    file = getattr(spec, setting)
    return file is not None and name in (file.name, file.stem)


def asking_for(path: Path, missing: list[str]) -> str:
    heading = f"{path} was made with these; give each with its flag, or the folder of the files with `models_dir`:"
    return "\n  ".join([heading, *missing])
