"""`generate --from PICTURE`. A record is data: it gives settings, and every file that it names must be named again."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from zimage.errors import InputError
from zimage.files import file_hash
from zimage.notices import tell
from zimage.pictures.metadata import (
    IMAGE_SETTINGS,
    MODEL_FILES,
    MODEL_SETTINGS,
    Record,
    read_metadata,
    request_of,
    unknown_keys,
)
from zimage.request.inputs import InputLora
from zimage.request.kinds import shown
from zimage.request.model import DEFAULT_MODEL, ModelSpec
from zimage.request.request import Request


def recall(path: Path, flags: Request, spec: ModelSpec) -> tuple[Request, ModelSpec, Record]:
    """Returns the picture's request and model, with any flags in the place of what was recorded, and its record."""
    record = read_metadata(path).record
    if record is None:
        raise InputError(f"{path} has no zimage record; it was made elsewhere, with --no-metadata, or saved again")
    if unknown := unknown_keys(record):
        raise InputError(f"{path} was made with {shown(unknown[0])}, which this zimage lacks; upgrade zimage")
    if "seed" not in record and flags.seed is None:
        raise InputError(f"{path} was drawn from a generator that no seed repeats; choose one with --seed")
    loras, missing_loras = _recorded_loras(record, flags.loras)
    if missing := [*_missing_model_files(record, spec), *missing_loras, *_missing_images(record, flags)]:
        raise InputError("\n  ".join([f"{path} was made with these; name each with its flag:", *missing]))
    recorded: dict[str, Any] = {name: record.get(name) for name in MODEL_SETTINGS}
    recorded["model"] = "demo" if record["model"] == "demo" else None
    return request_of(record).overridden(flags.given() | {"loras": loras}), ModelSpec(**recorded | spec.given()), record


def notice_other_weights(recorded: Record, now: Record) -> None:
    if any(recorded.get(key, now.get(key)) != now.get(key) for key in ("weights", "control_weights")):
        tell("these are not the weights that drew the picture, so it will differ")


def _missing_model_files(record: Record, spec: ModelSpec) -> list[str]:
    missing = []
    if not (spec.model or spec.diffusion_model) and record["model"] not in (DEFAULT_MODEL, "demo"):
        missing.append(f"`model` {record['model']}")
    for name in MODEL_FILES:
        if name in record and not getattr(spec, name) and (name == "control_net" or not spec.model):
            missing.append(f"`{name}` {record[name]}")
    return missing


def _missing_images(record: Record, flags: Request) -> list[str]:
    missing = []
    for name in (name for name in IMAGE_SETTINGS if name in record):
        if name not in flags.images:
            missing.append(f"`{name}` {_described(record[name])}")
        elif flags.images[name].sha256 != record[name]["sha256"]:
            flag = Request.settings()[name].as_flag.name
            tell(f"{flag} is not the recorded {_described(record[name])}, so the picture will differ")
    return missing


def _recorded_loras(record: Record, given: tuple[InputLora, ...] | None) -> tuple[tuple[InputLora, ...], list[str]]:
    """Finds the recorded LoRAs by their hashes, with their order and strengths. Any other LoRA replaces them all."""
    recorded = record.get("loras", [])
    by_hash = {_hash_of(lora): lora for lora in given or ()}
    if given == () or by_hash.keys() - {lora["sha256"] for lora in recorded}:
        if recorded:
            tell("--lora replaces the recorded LoRAs, so the picture will differ")
        return given or (), []
    found, missing = [], []
    for lora in recorded:
        if flag := by_hash.get(lora["sha256"]):
            found.append(replace(flag, strength=lora.get("strength")) if flag.strength is None else flag)
        else:
            missing.append(f"`loras` {_described(lora)}")
    return tuple(found), missing


def _hash_of(lora: InputLora) -> str:
    return file_hash(lora.source) if isinstance(lora.source, Path) and lora.source.is_file() else ""


def _described(file: dict[str, str]) -> str:
    return f"{file.get('name') or 'a picture'} (SHA-256 {file['sha256'][:16]})"
