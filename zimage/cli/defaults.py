"""Defaults for the model's flags, from a TOML file and from ZIMAGE_* variables."""

import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from zimage.errors import InputError
from zimage.files import home_expanded
from zimage.request.folders import NamedFiles
from zimage.request.kinds import Number, shown
from zimage.request.model import ModelSpec

WARM_MINUTES = Number(0, 7 * 24 * 60, "try 10")
NAMES = (*ModelSpec.settings(), "keep_warm")
# These describe one model, so they are forgotten when a flag names another.
OF_THE_MODEL = ("diffusion_model", "llm", "vae", "tokenizer", "variant", "model")
# For a key such as a.b.c, tomllib's time is quadratic in the length.
MAX_LINE_CHARACTERS = 2000


class Default(NamedTuple):
    typed: str
    origin: str


def config_file() -> Path:
    from platformdirs import user_config_path

    return user_config_path("zimage", appauthor=False, roaming=True) / "config.toml"


def read_defaults() -> dict[str, Default]:
    found = _from_file(config_file())
    for name in NAMES:
        if typed := os.environ.get(variable := f"ZIMAGE_{name.upper()}"):
            found[name] = Default(typed, variable)
    return found


def with_defaults(spec: ModelSpec, *, control: bool = False, own_model: bool = False) -> ModelSpec:
    """Fills in what no flag gave.

    The default ControlNet is used only with `control`. With `own_model`, the default model's files are not used.
    """
    skipped = {"keep_warm", *spec.given()}
    if not control:
        skipped.add("control_net")
    if spec.model or own_model:
        skipped |= set(OF_THE_MODEL)
    if spec.diffusion_model:
        skipped.add("variant")
    for name, (typed, origin) in read_defaults().items():
        if name not in skipped:
            spec = replace(spec, **{name: ModelSpec.settings()[name].kind.parse(f"{name} in {origin}", typed)})
    return spec


def models_folder(spec: ModelSpec) -> Path | None:
    return with_defaults(ModelSpec(models_dir=spec.models_dir), own_model=True).located().models_dir


def lora_folder(spec: ModelSpec, typed: str | Path | None) -> NamedFiles:
    return NamedFiles("loras", (home_expanded(typed),)) if typed else NamedFiles.within(models_folder(spec), "loras")


def warm_minutes(typed: str | None) -> float:
    if typed is None and (default := read_defaults().get("keep_warm")):
        return WARM_MINUTES.parse(f"keep_warm in {default.origin}", default.typed)
    return WARM_MINUTES.parse("--keep-warm", typed or 0)


def _from_file(path: Path) -> dict[str, Default]:
    found = {}
    for key, value in _entries(path).items():
        name = key.lower().replace("-", "_")
        if name not in NAMES or isinstance(value, dict | list):
            raise InputError(f"{path} sets {shown(key)}, but can give a value only to {', '.join(NAMES)}")
        if value == "":  # It is unset, as an empty variable is.
            continue
        is_file = name in ModelSpec.settings() and not ModelSpec.settings()[name].kind.is_plain
        beside = path.parent / home_expanded(str(value))
        # A relative path starts at the file, so that it means the same from every folder.
        found[name] = Default(str(beside if is_file and os.path.exists(beside) else value), str(path))
    return found


def _entries(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text("utf-8-sig")
        for number, line in enumerate(text.split("\n"), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"line {number} has more than {MAX_LINE_CHARACTERS:,} characters; shorten it")
        return tomllib.loads(text)
    except FileNotFoundError:
        return {}
    except RecursionError:
        raise InputError(f"cannot read {path}: a value is nested too deeply; write NAME = VALUE") from None
    except (OSError, ValueError) as error:
        is_bad_escape = "\\" in str(error) or "hex" in str(error)
        hint = "; put a Windows path in 'single quotes'" if is_bad_escape else ""
        raise InputError(f"cannot read {path}: {error}{hint}") from None
