"""How a picture was made: our exact JSON record, and AUTOMATIC1111's text. docs/metadata.md has the format."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin

from zimage.errors import InputError
from zimage.pictures import version_1
from zimage.pictures.reading import decode, exif_of, open_image
from zimage.request.inputs import ImageKind, InputImage
from zimage.request.kinds import Choice
from zimage.request.lora_tags import with_tags_as_words
from zimage.request.request import MASK_BLUR, Request
from zimage.request.resolved import Resolved

Record = dict[str, Any]
VERSION = 2
RECORD_KEY = "zimage"
TEXT_KEY = "parameters"
UNICODE_MARK = b"UNICODE\0"
MAX_JPEG_EXIF_BYTES = 65_500
IMAGE_SETTINGS = tuple(name for name, each in Request.settings().items() if isinstance(each.kind, ImageKind))
MODEL_FILES = ("diffusion_model", "llm", "vae", "control_net")
BAD_RECORD = (ValueError, TypeError, KeyError, ArithmeticError, RecursionError)
OTHER_INFO = {"xmp": "XMP", "photoshop": "IPTC", "comment": "a comment", "icc_profile": "a colour profile"}
MODEL_SETTINGS = ("variant", "dtype", "activations", "quant", "attention")
MODEL_KEYS = (*MODEL_FILES, *MODEL_SETTINGS, "weights", "control_weights")


class Metadata(NamedTuple):
    image: Image.Image
    text: str | None
    record: Record | None


def make_record(request: Resolved, **model: str | None) -> Record:
    """What plays no part is left out, so that a later setting changes no earlier picture's record."""
    record: Record = {"version": VERSION, **request.recorded_settings()}
    record |= {key: value for key, value in model.items() if value is not None}
    if request.loras:
        record["loras"] = [
            {"name": lora.loaded.name, "sha256": lora.loaded.sha256, "strength": lora.strength}
            for lora in request.loras
        ]
    for name, image in request.images.items():
        record[name] = {"sha256": image.sha256}
    return record


def request_of(record: Record) -> Request:
    """Returns the record's words and numbers. The files that it names are not opened."""
    plain = (name for name, each in Request.settings().items() if each.kind.is_plain)
    settings = {name: record[name] for name in plain if name in record}
    if "mask" in record:
        # A record leaves the usual blur out, but a cut-out would be given another.
        settings.setdefault("mask_blur", MASK_BLUR)
    # A record lists its LoRAs apart from its prompt, so any tag in that prompt was drawn as words.
    return with_tags_as_words(Request(**settings))


def recorded_marks(record: Record, mask: InputImage | None) -> str | None:
    """Returns the `mask_marks` with which the record's picture read this mask. It says nothing of another mask."""
    if mask is None or mask.sha256 != record.get("mask", {}).get("sha256"):
        return None
    from zimage.pictures.version_2 import guessed_marks  # NumPy is slow to import.

    return record.get("mask_marks") or guessed_marks(decode("mask", mask).image)


def parameters_text(record: Record) -> str:
    loras = {Path(lora["name"]).stem: lora for lora in record.get("loras", [])}
    lines = [" ".join([record["prompt"], *(f"<lora:{name}:{lora['strength']:g}>" for name, lora in loras.items())])]
    if record["negative_prompt"]:
        lines.append(f"Negative prompt: {record['negative_prompt']}")
    model = Path(record["diffusion_model"]).stem if "diffusion_model" in record else record["model"].split("/")[-1]
    settings = {
        "Steps": record["steps"],
        "Sampler": "Euler",
        "CFG scale": record["guidance"] + 1,
        "Seed": record.get("seed"),
        "Size": f"{record['width']}x{record['height']}",
        "Model": model,
    }
    for name, each in Request.settings().items():
        if each.label and name in record:
            settings[each.label] = each.kind.titles[record[name]] if isinstance(each.kind, Choice) else record[name]
    settings["Model hash"] = record.get("weights", "")[:10] or None
    settings["Quantization"] = record.get("quant")
    settings["Attention"] = record.get("attention")
    settings["Lora hashes"] = ", ".join(f"{name}: {lora['sha256'][:12]}" for name, lora in loras.items()) or None
    lines.append(", ".join(f"{label}: {_quoted(value)}" for label, value in settings.items() if value is not None))
    return "\n".join(lines)


def _quoted(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if any(sign in text for sign in ",:\n") else text


def info_entries(record: Record) -> dict[Any, Any]:
    """Returns what goes into a PIL picture's `info`."""
    return {RECORD_KEY: json.dumps(record), TEXT_KEY: parameters_text(record)}


def save_options(info: dict[Any, Any], container: str) -> dict[str, Any]:
    """Returns Pillow's arguments that write a picture's `info`, if it has a record."""
    if RECORD_KEY not in info:
        return {}
    if container == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text(TEXT_KEY, info[TEXT_KEY])
        chunks.add_text(RECORD_KEY, info[RECORD_KEY])
        return {"pnginfo": chunks}
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = f"{RECORD_KEY}:{info[RECORD_KEY]}"
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: UNICODE_MARK + info[TEXT_KEY].encode("utf-16-be", "replace")}
    data = exif.tobytes()
    if container == "JPEG" and len(data) > MAX_JPEG_EXIF_BYTES:
        raise InputError("the prompt is too long for a JPEG's metadata; save a PNG or WebP, or leave the metadata out")
    return {"exif": data}


def read_metadata(path: Path) -> Metadata:
    return metadata_of(open_image(path, path), path)


def peek_record(path: Path) -> tuple[tuple[int, int], Record | None]:
    """Returns a PNG's size and any sound record, without reading its pixels."""
    size = 0, 0
    with (
        contextlib.suppress(OSError, Image.DecompressionBombError, *BAD_RECORD),
        Image.open(path, formats=["PNG"]) as image,
    ):
        size = image.size
        return size, _checked(json.loads(image.info[RECORD_KEY]))
    return size, None


def peek_any_record(path: Path) -> Record | None:
    """Like `peek_record`, for any file that zimage saves."""
    if path.suffix.lower() == ".png":
        return peek_record(path)[1]
    with (
        contextlib.suppress(OSError, Image.DecompressionBombError, InputError),
        Image.open(path, formats=["JPEG", "WEBP"]) as image,
    ):
        return metadata_of(image, path).record
    return None


def metadata_of(image: Image.Image, path: object) -> Metadata:
    """A record may come from a stranger, so it is checked."""
    exif = exif_of(image)
    comment = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
    description = exif.get(ExifTags.Base.ImageDescription)
    text, stored = image.info.get(TEXT_KEY), image.info.get(RECORD_KEY)
    if isinstance(comment, bytes) and comment.startswith(UNICODE_MARK):
        data = comment.removeprefix(UNICODE_MARK)
        # Writers disagree on the byte order. The labels are ASCII, so the zeros show which it is.
        # Ours is big-endian whatever its prompt, and has a description beside it.
        is_little_endian = not description and data[1::2].count(0) > data[::2].count(0)
        text = text or data.decode("utf-16-le" if is_little_endian else "utf-16-be", "replace")
    elif isinstance(comment, bytes):
        text = text or comment[len(UNICODE_MARK) :].decode(errors="replace")
    if isinstance(description, str) and description.startswith(f"{RECORD_KEY}:"):
        stored = stored or description.removeprefix(f"{RECORD_KEY}:")
    try:
        return Metadata(image, text, None if stored is None else _checked(json.loads(stored)))
    except BAD_RECORD as error:
        raise InputError(f"the zimage record of {path} cannot be used: {error}") from error


def other_metadata(image: Image.Image) -> list[str]:
    """Names what a picture carries beside our record and AUTOMATIC1111's text."""
    exif = exif_of(image)
    found = ["a GPS position"] if ExifTags.IFD.GPSInfo in exif else []
    tags = {*exif, *exif.get_ifd(ExifTags.IFD.Exif)} - {
        ExifTags.IFD.GPSInfo,
        ExifTags.IFD.Exif,
        ExifTags.Base.UserComment,
    }
    if str(exif.get(ExifTags.Base.ImageDescription)).startswith(f"{RECORD_KEY}:"):
        tags.remove(ExifTags.Base.ImageDescription)
    found += [f"EXIF {ExifTags.TAGS.get(tag, tag)}" for tag in sorted(tags)]
    chunks = getattr(image, "text", {}).keys() - {RECORD_KEY, TEXT_KEY}
    found += sorted({"a ComfyUI workflow" if key in ("prompt", "workflow") else f"the text {key!r}" for key in chunks})
    return found + [title for key, title in OTHER_INFO.items() if image.info.get(key)]


def _checked(record: Record) -> Record:
    if record["version"] not in (1, VERSION):
        raise ValueError(f"it is of version {record['version']}, and this zimage reads up to {VERSION}; upgrade zimage")
    request_of(record)
    names = [record["model"], *(record.get(key, "") for key in MODEL_KEYS)]
    names += [lora[key] for lora in record.get("loras", []) for key in ("name", "sha256")]
    names += [record[key]["sha256"] for key in IMAGE_SETTINGS if key in record]
    if not all(isinstance(name, str) for name in names):
        raise TypeError("a name is not text")
    return version_1.migrated(record) if record["version"] == 1 else record


def unknown_keys(record: Record) -> list[str]:
    return sorted(record.keys() - {"version", "model", *MODEL_KEYS, *Request.settings()})
