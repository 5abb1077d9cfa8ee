"""Defaults for the model's flags, from a TOML file and from ZIMAGE_* variables."""

import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zimage.errors import InputError
from zimage.files import home_expanded
from zimage.request.kinds import shown
from zimage.request.model import ModelSpec

NAMES = (*ModelSpec.settings(), "keep_warm")
# These describe one model, so they are forgotten when a flag names another.
OF_THE_MODEL = ("diffusion_model", "llm", "vae", "tokenizer", "variant", "model")


class Remembered(NamedTuple):
    typed: str
    origin: str


def config_file() -> Path:
    from platformdirs import user_config_path

    return user_config_path("zimage", appauthor=False, roaming=True) / "config.toml"


def remembered() -> dict[str, Remembered]:
    found = _from_file(config_file())
    for name in NAMES:
        if typed := os.environ.get(variable := f"ZIMAGE_{name.upper()}"):
            found[name] = Remembered(typed, variable)
    return found


def with_defaults(spec: ModelSpec, control: bool = False, own_model: bool = False) -> ModelSpec:
    """Fills in what no flag gave. A ControlNet is loaded only for `control`, and `own_model` means that none is."""
    skipped = {"keep_warm", *spec.given(), *([] if control else ["control_net"])}
    if spec.model or own_model:
        skipped |= set(OF_THE_MODEL)
    if spec.diffusion_model:
        skipped.add("variant")
    for name, (typed, origin) in remembered().items():
        if name not in skipped:
            spec = replace(spec, **{name: ModelSpec.settings()[name].kind.parse(f"{name} in {origin}", typed)})
    return spec


def _from_file(path: Path) -> dict[str, Remembered]:
    try:
        entries = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        hint = "; put a Windows path in 'single quotes'" if "\\" in str(error) or "hex" in str(error) else ""
        raise InputError(f"cannot read {path}: {error}{hint}") from None
    found = {}
    for key, value in entries.items():
        name = key.lower().replace("-", "_")
        if name not in NAMES or isinstance(value, dict | list):
            raise InputError(f"{path} sets {shown(key)}, but can give a value only to {', '.join(NAMES)}")
        if value == "":  # It is unset, as an empty variable is.
            continue
        is_file = name in ModelSpec.settings() and not ModelSpec.settings()[name].kind.is_plain
        beside = path.parent / home_expanded(str(value))
        # A relative path starts at the file, so that it means the same from every folder.
        found[name] = Remembered(str(beside if is_file and os.path.exists(beside) else value), str(path))
    return found
