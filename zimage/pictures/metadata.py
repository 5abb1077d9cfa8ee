"""A picture's memory of how it was made: our exact JSON, and AUTOMATIC1111's text. docs/metadata.md has the format."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from zimage.errors import InputError
from zimage.pictures.reading import open_image
from zimage.request.request import Request

Record = dict[str, Any]
VERSION = 1
KEY, TEXT_KEY = "zimage", "parameters"
UNICODE = b"UNICODE\0"
MOST_JPEG_EXIF_BYTES = 65_500
# Beside the request's own fields: the files that are recorded by name and hash, and the model's, by name.
INPUT_FILES = ("init_image", "mask", "control_image")
MODEL_FILES = ("diffusion_model", "llm", "vae", "control_net")
SETTING_NAMES = {
    "shift": "Shift",
    "strength": "Denoising strength",
    "hires": "Hires upscale",
    "quant": "Quantization",
}


def make_record(request: Request, **conditions: Any) -> Record:
    """What plays no part is left out, so that a later field changes no earlier picture's record."""
    entries = {"version": VERSION, **asdict(request), **conditions}
    return {key: value for key, value in entries.items() if value not in (None, [], ())}


def request_of(record: Record) -> Request:
    own: dict[str, Any] = {field.name: record[field.name] for field in fields(Request) if field.name in record}
    return Request(**{**own, "seed": own.get("seed")})


def parameters_text(record: Record) -> str:
    loras = {Path(lora["name"]).stem: lora for lora in record.get("loras", [])}
    lines = [" ".join([record["prompt"], *(f"<lora:{name}:{lora['strength']:g}>" for name, lora in loras.items())])]
    lines += [f"Negative prompt: {record['negative_prompt']}"] * bool(record["negative_prompt"])
    model = Path(record["diffusion_model"]).stem if "diffusion_model" in record else record["model"].split("/")[-1]
    settings = {
        "Steps": record["steps"],
        "Sampler": "Euler",
        "CFG scale": record["guidance"] + 1,
        "Seed": record.get("seed"),
        "Size": f"{record['width']}x{record['height']}",
        "Model": model,
        **{name: record.get(key) for key, name in SETTING_NAMES.items()},
        "Lora hashes": ", ".join(f"{name}: {lora['sha256'][:12]}" for name, lora in loras.items()) or None,
    }
    return "\n".join([*lines, ", ".join(f"{name}: {_quoted(v)}" for name, v in settings.items() if v is not None)])


def _quoted(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if any(sign in text for sign in ",:\n") else text


def entries(record: Record) -> dict[Any, Any]:
    """For a picture's `info`."""
    return {KEY: json.dumps(record), TEXT_KEY: parameters_text(record)}


def save_options(info: dict[Any, Any], container: str) -> dict[str, Any]:
    """Pillow's arguments that write a picture's `info`, if it has a record."""
    if KEY not in info:
        return {}
    if container == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text(TEXT_KEY, info[TEXT_KEY])
        chunks.add_text(KEY, info[KEY])
        return {"pnginfo": chunks}
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = f"{KEY}:{info[KEY]}"
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: UNICODE + info[TEXT_KEY].encode("utf-16-be", "replace")}
    if len(data := exif.tobytes()) > MOST_JPEG_EXIF_BYTES and container == "JPEG":
        raise InputError("the prompt is too long for a JPEG's metadata; save a PNG or WebP, or use --no-metadata")
    return {"exif": data}


def read(path: Path) -> tuple[Image.Image, str | None, Record | None]:
    """A picture, with its text and its record if it has them. A record comes from a stranger, and is checked."""
    image = open_image(path, path)
    exif = image.getexif()
    comment, description = (
        exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment),
        exif.get(ExifTags.Base.ImageDescription),
    )
    text, stored = image.info.get(TEXT_KEY), image.info.get(KEY)
    if isinstance(comment, bytes) and comment.startswith(UNICODE):
        text = text or comment.removeprefix(UNICODE).decode("utf-16-be", "replace")
    if isinstance(description, str) and description.startswith(f"{KEY}:"):
        stored = stored or description.removeprefix(f"{KEY}:")
    try:
        return image, text, None if stored is None else _checked(json.loads(stored))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"the zimage record of {path} cannot be used: {error}") from error


def _checked(record: Record) -> Record:
    if record["version"] != VERSION:
        raise ValueError(f"it is of version {record['version']}, and this zimage reads {VERSION}; upgrade zimage")
    request_of(record)
    files = [*record.get("loras", []), *(record[key] for key in INPUT_FILES if key in record)]
    names = [record["model"], *(record.get(key, "") for key in (*MODEL_FILES, "variant", "dtype", "quant"))]
    texts = [*names, *(file[key] for file in files for key in ("name", "sha256"))]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("a name is not text")
    return record
