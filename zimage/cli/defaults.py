"""Defaults for flags, from a TOML file and from ZIMAGE_* variables."""

import difflib
import os
import tomllib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from zimage.errors import InputError
from zimage.files import home_expanded
from zimage.notices import tell_once
from zimage.request.folders import NamedFiles
from zimage.request.inputs import ImageKind, parse_lora
from zimage.request.kinds import Kind, Margins, Number, Sigmas, shown
from zimage.request.model import ModelSpec
from zimage.request.request import Request

WARM_MINUTES = Number(0, 7 * 24 * 60, "try 10")
PICTURE_FLAGS = {
    each.flag: each
    for each in Request.settings().values()
    if each.name != "prompt" and not isinstance(each.kind, ImageKind)
}
SERVER_FLAGS = (
    *("host", "port", "api_key", "queue", "lora_dir", "gallery", "allow_origin", "log_level"),
    *("no_metadata", "replicas", "ray_address"),
)
GENERATE_FLAGS = ("aspect", "keep_warm", "format", "lora_model_dir", "wildcards")
NAMES = (*ModelSpec.settings(), *PICTURE_FLAGS, *SERVER_FLAGS, *GENERATE_FLAGS)
FOLDERS = ("lora_dir", "gallery", "lora_model_dir", "wildcards")
REPEATED = ("lora", "allow_origin")
LISTS = (*REPEATED, *(flag for flag, each in PICTURE_FLAGS.items() if isinstance(each.kind, Sigmas | Margins)))
# These describe one model, so they are forgotten when a flag names another.
OF_THE_MODEL = ("diffusion_model", "llm", "vae", "tokenizer", "variant", "model")
# For a key such as a.b.c, tomllib's time is quadratic in the length.
MAX_LINE_CHARACTERS = 2000


class Default(NamedTuple):
    typed: str
    origin: str

    @property
    def parts(self) -> list[str]:
        """The values of a flag that may be given several times."""
        return [part.strip() for part in self.typed.split(";") if part.strip()]


def config_file() -> Path:
    from platformdirs import user_config_path

    return user_config_path("zimage", appauthor=False, roaming=True) / "config.toml"


def read_defaults() -> dict[str, Default]:
    """Returns them by their flags' names, the variables' first."""
    found = _from_variables()
    return found | {name: default for name, default in _from_file(config_file()).items() if name not in found}


def flag_or_default(name: str, typed: Any, kind: Kind) -> Any:
    """Returns None if there is neither."""
    if typed is not None:
        return kind.parse(f"--{name.replace('_', '-')}", typed)
    default = read_defaults().get(name)
    return default and kind.parse(f"{name} in {default.origin}", default.typed)


def picture_defaults(without: Collection[str]) -> dict[str, Any]:
    """Returns the defaults of a picture's settings by their names, and any "aspect". `without` leaves flags out."""
    defaults = {flag: default for flag, default in read_defaults().items() if flag in (*PICTURE_FLAGS, "aspect")}
    dropped = {_plain(name.removeprefix("--")) for name in without}
    if unknown := dropped - defaults.keys():
        raise InputError(f"--without {shown(min(unknown))} drops a default, or a setting of --from, and it is neither")
    values = {}
    for flag, default in defaults.items():
        if flag in dropped:
            continue
        name = f"{flag} in {default.origin}"
        if flag == "aspect":
            from zimage.request.aspect import Aspect

            values[flag] = Aspect.parse(name, default.typed, is_default=True)
        else:
            spelling = replace(PICTURE_FLAGS[flag].as_field, name=name)
            values[spelling.setting.name] = spelling.parse(default.parts if flag in REPEATED else default.typed)
    return values


def with_defaults(
    spec: ModelSpec, *, control: bool = False, own_model: bool = False, finds_files: bool = True
) -> ModelSpec:
    """Fills in what no flag gave.

    The default ControlNet is used only with `control`. With `own_model`, the default model's files are not used.
    """
    skipped = set(spec.given())
    if not control:
        skipped.add("control_net")
    if spec.model or own_model:
        skipped |= set(OF_THE_MODEL)
    if spec.diffusion_model:
        skipped.add("variant")
    for name, (typed, origin) in read_defaults().items():
        if name in ModelSpec.settings() and name not in skipped:
            spec = replace(spec, **{name: ModelSpec.settings()[name].kind.parse(f"{name} in {origin}", typed)})
    return with_found_files(spec) if finds_files and not own_model else spec


def with_found_files(spec: ModelSpec) -> ModelSpec:
    """Takes the default model's files from the models folder, if they are there."""
    if spec.model or not spec.models_dir:
        return spec
    from zimage.cli.published_files import with_published_files

    return with_published_files(spec)


def models_folder(spec: ModelSpec) -> Path | None:
    return with_defaults(ModelSpec(models_dir=spec.models_dir), own_model=True).located().models_dir


def lora_folder(spec: ModelSpec, typed: str | Path | None) -> NamedFiles:
    return NamedFiles("loras", (home_expanded(typed),)) if typed else NamedFiles.within(models_folder(spec), "loras")


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")


def _nearest(name: str) -> str | None:
    """Returns the default that was most likely meant."""
    for flag, each in PICTURE_FLAGS.items():
        if name in (each.name, each.argument):
            return flag
    return next(iter(difflib.get_close_matches(name[:100], NAMES, 1, 0.8)), None)


def _caution(nearest: str) -> str:
    """diffusers' guidance_scale is the same setting, but counts from 0."""
    return " (where 1 is off)" if nearest == "cfg_scale" else ""


def _from_variables() -> dict[str, Default]:
    found = {}
    for variable, typed in sorted(os.environ.items()):
        if not (variable.startswith("ZIMAGE_") and typed):
            continue
        if (name := _plain(variable.removeprefix("ZIMAGE_"))) in NAMES:
            found[name] = Default(typed, variable)
        elif near := _nearest(name):
            raise InputError(
                f"{variable} is no default, but is very like ZIMAGE_{near.upper()}{_caution(near)}; rename or unset it"
            )
        else:  # A user's own script may have a use for it.
            tell_once(f"The variable {variable} means nothing to zimage.")
    return found


def _from_file(path: Path) -> dict[str, Default]:
    found = {}
    for key, value in _entries(path).items():
        name = _plain(key)
        if isinstance(value, dict):
            raise InputError(f"{path} has the section {shown(key)}; remove its heading, and write only NAME = VALUE")
        if name not in NAMES:
            near = _nearest(name)
            way_out = f"the nearest is {near}{_caution(near)}" if near else "docs/command-line.md lists them"
            raise InputError(f"{path} sets {shown(key)}, which is no default; {way_out}")
        if isinstance(value, list) and name not in LISTS:
            raise InputError(f"{path} gives {shown(key)} a list; give it one value")
        parts = [_located(name, str(part), path.parent) for part in (value if isinstance(value, list) else [value])]
        if typed := (";" if name in REPEATED else ",").join(parts):  # Otherwise it is unset, as an empty variable is.
            found[name] = Default(typed, str(path))
    return found


def _located(name: str, typed: str, folder: Path) -> str:
    """A relative path starts at the config file, so that it means the same from every folder."""
    is_file = name in ModelSpec.settings() and not ModelSpec.settings()[name].kind.is_plain
    if name == "lora" and typed:
        lora = parse_lora(typed, folder)
        return str(lora.source) if lora.strength is None else f"{lora.source}:{lora.strength}"
    if not (typed and (is_file or name in FOLDERS)):
        return typed
    beside = folder / home_expanded(typed)
    # A file that is not there may be a name in the models folder, or a hub id.
    return str(beside) if name in FOLDERS or os.path.exists(beside) else typed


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
