"""`generate --from PICTURE`. A record is data: it gives settings, and every file that it names must be named again."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from zimage.cli.options import ModelFlags
from zimage.cli.terminal import tell
from zimage.errors import InputError
from zimage.pictures import metadata as records
from zimage.pictures.reading import Photos, file_hash
from zimage.request.request import DEFAULT_MODEL, QUANT_MODES, VARIANTS, Request

LoraFlag = tuple[Path, float | None]


class Recalled:
    def __init__(self, path: Path) -> None:
        record = records.read(path)[2]
        if record is None:
            raise InputError(f"{path} has no zimage record; it was made elsewhere, with --no-metadata, or saved again")
        self.path, self.record = path, record
        self.missing: list[str] = []

    def request(self, flags: dict[str, Any]) -> Request:
        if "seed" not in self.record and "seed" not in flags:
            raise InputError(f"{self.path} was drawn from a generator that no seed repeats; choose one with --seed")
        return records.request_of(self.record).overridden(flags)

    def model(self, flags: ModelFlags) -> ModelFlags:
        record, own_model = self.record, flags.model or flags.diffusion_model
        if not own_model and record["model"] not in (DEFAULT_MODEL, "demo"):
            self.missing.append(f"--model {record['model']}")
        for key in records.MODEL_FILES:
            if key in record and not getattr(flags, key) and (key == "control_net" or not flags.model):
                self.missing.append(f"--{key.replace('_', '-')} {record[key]}")
        if record.get("variant", "turbo") not in VARIANTS or record.get("quant", "int8") not in QUANT_MODES:
            raise InputError(f"{self.path} has a variant or a quantisation that is not known here; upgrade zimage")
        return replace(
            flags,
            model=flags.model or ("demo" if record["model"] == "demo" else None),
            dtype=flags.dtype or record.get("dtype"),
            quant=flags.quant or record.get("quant"),
            variant=flags.variant or record.get("variant"),
        )

    def check_photos(self, photos: Photos) -> None:
        for key in (key for key in records.INPUT_FILES if key in self.record):
            flag, photo = f"--{key.replace('_', '-')}", getattr(photos, key)
            if photo is None:
                self.missing.append(f"{flag} {_described(self.record[key])}")
            elif photo.sha256 != self.record[key]["sha256"]:
                tell(f"{flag} is not the recorded {_described(self.record[key])}, so the picture will differ")

    def loras(self, given: list[LoraFlag], none: bool) -> list[LoraFlag]:
        """The recorded ones, found by their hashes, in their order and at their strengths. Any other replaces them."""
        recorded, hashes = (
            self.record.get("loras", []),
            [file_hash(path) if path.is_file() else "" for path, _ in given],
        )
        if none or set(hashes) - {lora["sha256"] for lora in recorded}:
            if recorded:
                tell("--lora replaces the recorded LoRAs, so the picture will differ")
            return given
        flags, found = dict(zip(hashes, given, strict=True)), []
        for lora in recorded:
            if lora["sha256"] in flags:
                path, strength = flags[lora["sha256"]]
                found.append((path, lora.get("strength") if strength is None else strength))
            else:
                self.missing.append(f"--lora {_described(lora)}")
        return found

    def ask_for_the_missing(self) -> None:
        if self.missing:
            raise InputError("\n  ".join([f"{self.path} was made with these; name each with its flag:", *self.missing]))


def _described(file: dict[str, str]) -> str:
    return f"{file['name'] or 'a picture from Python'} (SHA-256 {file['sha256'][:16]})"
