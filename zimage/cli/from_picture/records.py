"""One of our own pictures, whose record has every setting."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from zimage.cli.from_picture.flags import Flags, asking_for, dropped_settings, with_files
from zimage.errors import InputError
from zimage.files import file_hash
from zimage.notices import tell
from zimage.pictures.metadata import (
    IMAGE_SETTINGS,
    MODEL_FILES,
    MODEL_SETTINGS,
    Record,
    recorded_marks,
    request_of,
    unknown_keys,
)
from zimage.request.folders import NamedFiles
from zimage.request.inputs import InputLora
from zimage.request.kinds import shown
from zimage.request.model import DEFAULT_MODEL, ModelSpec
from zimage.request.request import Request


def from_record(path: Path, whole_record: Record, flags: Flags) -> tuple[Request, ModelSpec, Record]:
    dropped = dropped_settings(flags.without, whole_record)
    record = {key: value for key, value in whole_record.items() if key not in dropped}
    if unknown := unknown_keys(record):
        raise InputError(f"{path} was made with {shown(unknown[0])}, which this zimage lacks; upgrade zimage")
    if "seed" not in whole_record and not flags.gives("seed"):
        raise InputError(f"{path} was drawn from a generator that no seed repeats; choose one with --seed")
    spec, missing = _model(record, flags)
    loras, missing_loras = _recorded_loras(record, flags.request.loras, flags.loras)
    if missing := [*missing, *missing_loras, *_missing_images(record, flags.request)]:
        raise InputError(asking_for(path, missing))
    request = request_of(record)
    if "mask_marks" not in dropped:
        request = replace(request, mask_marks=recorded_marks(record, flags.request.mask))
    if flags.gives("prompt"):
        request = replace(request, tags_as_words=None)
    return request.overridden(flags.request.given() | {"loras": loras}), spec, record


def notice_other_weights(recorded: Record, now: Record) -> None:
    if any(recorded.get(key, now.get(key)) != now.get(key) for key in ("weights", "control_weights")):
        tell("these are not the weights that drew the picture, so it will differ")


def _model(record: Record, flags: Flags) -> tuple[ModelSpec, list[str]]:
    """Returns the recorded model, and a line for each part of it that was not found."""
    model = record.get("model", DEFAULT_MODEL)
    files = {name: record[name] for name in MODEL_FILES if name in record}
    spec, missing = with_files(flags, files, own_model=model == "demo" or (model == DEFAULT_MODEL and not files))
    if model == "demo":
        spec = replace(spec, model=spec.model or model)
    if not (spec.model or spec.diffusion_model) and model != DEFAULT_MODEL:
        missing.append(f"`model` {model}")
    # What a record leaves out was off, whatever the config file says now.
    recorded: dict[str, Any] = {"quant": "none", "attention": "exact"}
    recorded |= {name: record[name] for name in MODEL_SETTINGS if record.get(name)}
    return replace(spec, **{name: value for name, value in recorded.items() if not flags.gives(name)}), missing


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
    files = folder.listing().values() if recorded else ()
    names = {lora["name"] for lora in recorded if lora["sha256"] not in by_hash}
    by_hash = {_hash_of(file): InputLora(file) for file in files if file.name in names} | by_hash
    for lora in recorded:
        if own := by_hash.get(lora["sha256"]):
            found.append(replace(own, strength=lora.get("strength")) if own.strength is None else own)
        else:
            missing.append(f"`loras` {_described(lora)}")
    return tuple(found), missing


def _hash_of(source: object) -> str:
    return file_hash(source) if isinstance(source, Path) and source.is_file() else ""


def _described(file: dict[str, str]) -> str:
    return f"{file.get('name') or 'a picture'} (SHA-256 {file['sha256'][:16]})"
