"""A request's fields, checked against the server's limits. No field names a path or a URL."""

import io
import json
import random
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from zimage.errors import InputError
from zimage.pictures.reading import Photo, Photos, as_rgb, open_image, open_mask
from zimage.request.request import LARGEST_SEED, Request, check_number

MOST_PIXELS, LONGEST_SIDE = 2048 * 2048, 4096
MOST_IMAGES, MOST_STEPS, MOST_PARTIAL_IMAGES, MOST_LORAS = 10, 100, 3, 8
MOST_PROMPT_CHARACTERS = 32_000
MOST_BODY_BYTES, MOST_UPLOADED_PIXELS = 32 << 20, 50_000_000
SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}
# Clients send these, and they have no meaning here.
IGNORED = {"model", "quality", "style", "moderation", "user", "input_fidelity", "safety_identifier"}


class Refused(Exception):
    """An answer in OpenAI's error shape."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, param, status, code)
        self.message, self.param, self.status, self.code = message, param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Job:
    request: Request
    count: int
    loras: tuple[tuple[str, float], ...]
    output_format: str
    quality: int | None
    as_url: bool
    stream: bool
    partial_images: int
    image: bytes | None = None
    mask: bytes | None = None

    def photos(self) -> Photos:
        """They wait as the bytes that came, which are far smaller. In this API alpha 0 marks what to repaint."""
        if self.image is None:
            return Photos()
        image = _uploaded(self.image, "image")
        marked = image if self.mask is None else _uploaded(self.mask, "mask")
        holes = ImageOps.invert(ImageOps.exif_transpose(marked).convert("RGBA").getchannel("A"))
        if any(holes.histogram()[128:]):
            return Photos(Photo.of(as_rgb(image), self.image), open_mask(holes))
        if self.mask is not None:
            raise InputError("the mask has no transparent pixel, so it would change nothing; erase the part to redraw")
        return Photos(Photo.of(as_rgb(image), self.image))


class Picture(NamedTuple):
    data: bytes
    size: tuple[int, int]
    partial_index: int | None = None
    record: dict[str, Any] | None = None
    seconds: float = 0
    tokens: int = 0


def _uploaded(data: bytes, name: str) -> Image.Image:
    return open_image(io.BytesIO(data), f"the {name}", MOST_UPLOADED_PIXELS)


class _Fields:
    """A form's values are all text, so numbers are taken as text too."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.left = {name: value for name, value in fields.items() if value is not None and name not in IGNORED}

    def text(self, name: str) -> str:
        value = self.left.pop(name, "")
        if not isinstance(value, str) or len(value) > MOST_PROMPT_CHARACTERS:
            raise Refused(f"{name} must be a string of at most {MOST_PROMPT_CHARACTERS:,} characters", name)
        return value

    def choice(self, name: str, *choices: str) -> str:
        value = str(self.left.pop(name, choices[0])).lower()
        if value not in choices:
            raise Refused(f"{name} {value[:40]!r} is not one of {', '.join(choices)}", name)
        return value

    def number(self, name: str, kind: type, least: float, most: float, default: Any = None) -> Any:
        if name not in self.left:
            return default
        given = self.left.pop(name)
        try:
            value = kind(re.sub(r"\.0$", "", str(given)))
        except ValueError:
            value = None
        if value is None or not least <= value <= most:
            what = "a whole number" if kind is int else "a number"
            raise Refused(f"{name} {str(given)[:40]!r} is not {what} from {least} to {most}", name)
        return value

    def size(self) -> tuple[int | None, int | None]:
        size = self.text("size").lower() or "auto"
        if size == "auto":
            return None, None
        if not (match := re.fullmatch(r"(\d{1,6})x(\d{1,6})", size)):
            raise Refused(f"size {size[:40]!r} is neither auto nor WIDTHxHEIGHT, such as 1024x1024", "size")
        width, height = map(int, match.groups())
        if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
            raise Refused(f"size {size} is past the limits: the pixels of 2048x2048, and {LONGEST_SIDE} a side", "size")
        try:
            Request("", width, height)
        except InputError as error:
            raise Refused(str(error), "size") from None
        return width, height

    def loras(self) -> tuple[tuple[str, float], ...]:
        given = self.left.pop("loras", [])
        try:
            given = json.loads(given) if isinstance(given, str) else given
            pairs = [(each, 1) if isinstance(each, str) else (each["name"], each.get("strength", 1)) for each in given]
            if not isinstance(given, list) or not all(isinstance(name, str) for name, _ in pairs):
                raise TypeError
            loras = {name: check_number("strength", strength, -100, 100) for name, strength in pairs}
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Refused('loras must be a list such as [{"name": "film", "strength": 0.8}]', "loras") from None
        if len(loras) != len(pairs) or len(loras) > MOST_LORAS:
            raise Refused(f"loras may name up to {MOST_LORAS} LoRAs, each once", "loras")
        return tuple(loras.items())


def parse(given: dict[str, Any], image: bytes | None = None, mask: bytes | None = None) -> Job:
    fields = _Fields(given)
    if not (prompt := fields.text("prompt")).strip():
        raise Refused("there is no prompt; say what to draw", "prompt")
    count = fields.number("n", int, 1, MOST_IMAGES, 1)
    seed = fields.number("seed", int, -1, LARGEST_SEED - count + 1, -1)
    request = Request(
        prompt,
        *fields.size(),
        fields.number("steps", int, 1, MOST_STEPS, fields.number("num_inference_steps", int, 1, MOST_STEPS)),
        random.getrandbits(32) if seed == -1 else seed,
        fields.number("guidance_scale", float, 0, 100),
        fields.text("negative_prompt"),
        shift=fields.number("flow_shift", float, 0.01, 100),
        strength=fields.number("strength", float, 0, 1) if image else None,
    )
    fields.choice("background", "auto", "opaque")
    job = Job(
        request,
        count,
        fields.loras(),
        fields.choice("output_format", *SUFFIXES),
        fields.number("output_compression", int, 0, 100),
        fields.choice("response_format", "b64_json", "url") == "url",
        fields.choice("stream", "false", "true") == "true",
        fields.number("partial_images", int, 0, MOST_PARTIAL_IMAGES, 0),
        image,
        mask,
    )
    for name in fields.left:
        raise Refused(f"{name[:40]!r} is not a parameter of this endpoint", name[:40], code="unknown_parameter")
    return job
