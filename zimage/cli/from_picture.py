"""`generate --from PICTURE`. A picture is data: a file that it names is looked for only in the models folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zimage.cli.defaults import models_folder, with_defaults
from zimage.errors import InputError
from zimage.files import file_hash
from zimage.notices import tell
from zimage.pictures.metadata import (
    IMAGE_SETTINGS,
    MODEL_FILES,
    Record,
    read_metadata,
    recorded_marks,
    request_of,
    unknown_keys,
)
from zimage.pictures.other_tools import Recipe, recipe_of
from zimage.request.dialects import SETTINGS
from zimage.request.folders import NamedFiles
from zimage.request.inputs import LORA_STRENGTH, LORA_TAG, InputLora
from zimage.request.kinds import shown
from zimage.request.model import DEFAULT_MODEL, ModelSpec
from zimage.request.request import Request

Redrawing = tuple[Request, ModelSpec, Record]


def from_picture(path: Path, flags: Request, spec: ModelSpec, without: Sequence[str] = ()) -> Redrawing:
    """Returns the picture's request and model, with any flags in the place of what was recorded, and its record."""
    metadata = read_metadata(path)
    spec = replace(spec, models_dir=models_folder(spec))
    if metadata.record is not None:
        return _from_record(path, _without(metadata.record, without), flags, spec)
    try:
        recipe = recipe_of(metadata)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if recipe is None:
        raise InputError(f"{path} has no settings of zimage, AUTOMATIC1111 or ComfyUI; saving it again removes them")
    return _from_recipe(path, recipe, flags, spec, without)


def notice_other_weights(recorded: Record, now: Record) -> None:
    if any(recorded.get(key, now.get(key)) != now.get(key) for key in ("weights", "control_weights")):
        tell("these are not the weights that drew the picture, so it will differ")


def _without(entries: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Drops entries by any of their names, with whatever means nothing without them."""
    spellings = {spelled: each.name for each in SETTINGS.values() for spelled in (each.flag, each.argument)}
    keys = {key.lower().replace("-", "_"): key for key in entries}
    dropped = set()
    for name in names:
        plain = name.removeprefix("--").lower().replace("-", "_")
        if (key := keys.get(spellings.get(plain, plain))) is None:
            raise InputError(f"--without {shown(name)} is nothing that the picture was made with")
        dropped.add(key)
    for name, each in SETTINGS.items():
        if each.needs in dropped:
            dropped.add(name)
    if "control_image" in dropped:
        dropped |= {"control_net", "control_weights"}
    return {key: value for key, value in entries.items() if key not in dropped} | dict.fromkeys(dropped & {"seed"})


def _from_record(path: Path, record: Record, flags: Request, spec: ModelSpec) -> Redrawing:
    if unknown := unknown_keys(record):
        raise InputError(f"{path} was made with {shown(unknown[0])}, which this zimage lacks; upgrade zimage")
    if "seed" not in record and flags.seed is None:
        raise InputError(f"{path} was drawn from a generator that no seed repeats; choose one with --seed")
    model = record.get("model", DEFAULT_MODEL)
    recorded: dict[str, Any] = {"variant": record.get("variant"), "dtype": record.get("dtype")}
    recorded |= {"quant": record.get("quant", "none"), "attention": record.get("attention", "exact")}
    recorded["activations"] = record.get("activations")
    files = {name: record[name] for name in MODEL_FILES if name in record}
    located, missing = _with_files(spec, files, own_model=model == "demo" or (model == DEFAULT_MODEL and not files))
    if model == "demo":
        located = replace(located, model=located.model or model)
    if not (located.model or located.diffusion_model) and model != DEFAULT_MODEL:
        missing.append(f"`model` {model}")
    loras, missing_loras = _recorded_loras(record, flags.loras, NamedFiles.within(located.models_dir, "loras"))
    _require_nothing(path, [*missing, *missing_loras, *_missing_images(record, flags)])
    located = replace(
        located, **{name: value for name, value in recorded.items() if value and name not in spec.given()}
    )
    request = replace(request_of(record), mask_marks=recorded_marks(record, flags.mask))
    if flags.prompt is not None:
        request = replace(request, tags_as_words=None)
    return request.overridden(flags.given() | {"loras": loras}), located, record


def _from_recipe(path: Path, recipe: Recipe, flags: Request, spec: ModelSpec, without: Sequence[str]) -> Redrawing:
    has_tags = LORA_TAG.search(str(recipe.typed.get("prompt")))
    entries = recipe.typed | recipe.files | dict.fromkeys(recipe.obstacles)
    kept = _without(entries | ({"loras": recipe.loras} if recipe.loras or has_tags else {}), without)
    if obstacles := sorted(recipe.obstacles & kept.keys()):
        names = ", ".join(map(shown, obstacles))
        raise InputError(f"{path} was made with {names}, which zimage lacks; drop each with --without NAME")
    recipe.typed = {name: kept[name] for name in recipe.typed.keys() - flags.given() if kept.get(name) is not None}
    request = recipe.request()
    spec, missing = _with_files(spec, {name: file for name, file in recipe.files.items() if name in kept})
    loras = []
    if flags.loras is None and "loras" in kept:
        folder = NamedFiles.within(spec.models_dir, "loras")
        for name, strength in recipe.loras:
            if file := folder.search(name):
                loras.append(InputLora(file, LORA_STRENGTH.parse("the strength", strength)))
            else:
                missing.append(f"`loras` {name}:{strength}")
    elif request.prompt:
        request = replace(request, prompt=LORA_TAG.sub("", request.prompt).strip())
    if request.strength is not None and not flags.init_image:
        missing.append("`init_image`, the photo that it started from")
    _require_nothing(path, missing)
    return request.overridden({"loras": tuple(loras)} | flags.given()), spec, {}


def _with_files(spec: ModelSpec, names: dict[str, str], own_model: bool = False) -> tuple[ModelSpec, list[str]]:
    """Returns the model, with the files that a picture names, and a line for each that was not found."""
    filled = with_defaults(spec, control="control_net" in names, own_model=own_model)
    missing = []
    for setting, name in names.items():
        if getattr(spec, setting) or (spec.model and setting != "control_net"):
            continue
        usual = getattr(filled, setting)
        if file := NamedFiles.within(filled.models_dir, setting).search(name):
            filled = replace(filled, **{setting: file})  # type: ignore[arg-type]
        elif not (usual and name in (usual.name, usual.stem)):
            missing.append(f"`{setting}` {name}")
    return filled, missing


def _require_nothing(path: Path, missing: list[str]) -> None:
    if missing:
        heading = f"{path} was made with these; name each with its flag, or their folder with `models_dir`:"
        raise InputError("\n  ".join([heading, *missing]))


def _missing_images(record: Record, flags: Request) -> list[str]:
    missing = []
    for name in (name for name in IMAGE_SETTINGS if name in record):
        if name not in flags.images:
            missing.append(f"`{name}` {_described(record[name])}")
        elif flags.images[name].sha256 != record[name]["sha256"]:
            flag = Request.settings()[name].as_flag.name
            tell(f"{flag} is not the recorded {_described(record[name])}, so the picture will differ")
    return missing


def _recorded_loras(
    record: Record, given: tuple[InputLora, ...] | None, folder: NamedFiles
) -> tuple[tuple[InputLora, ...], list[str]]:
    """Finds the recorded LoRAs by their hashes, with their order and strengths. Any other LoRA replaces them all."""
    recorded = record.get("loras", [])
    by_hash = {_hash_of(lora.source): lora for lora in given or ()}
    if given == () or by_hash.keys() - {lora["sha256"] for lora in recorded}:
        if recorded:
            tell("--lora replaces the recorded LoRAs, so the picture will differ")
        return given or (), []
    found, missing = [], []
    for lora in recorded:
        namesakes = (file for file in folder.listing().values() if file.name == lora["name"])
        own = by_hash.get(lora["sha256"]) or next(
            (InputLora(f) for f in namesakes if _hash_of(f) == lora["sha256"]), None
        )
        if own:
            found.append(replace(own, strength=lora.get("strength")) if own.strength is None else own)
        else:
            missing.append(f"`loras` {_described(lora)}")
    return tuple(found), missing


def _hash_of(source: object) -> str:
    return file_hash(source) if isinstance(source, Path) and source.is_file() else ""


def _described(file: dict[str, str]) -> str:
    return f"{file.get('name') or 'a picture'} (SHA-256 {file['sha256'][:16]})"
