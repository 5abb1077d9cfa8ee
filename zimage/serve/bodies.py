"""The bodies of OpenAI's two requests for pictures. No field names a path or a URL."""

import json
import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator

from zimage.errors import InputError
from zimage.request.dialects import FIELDS
from zimage.request.inputs import LORA_STRENGTH
from zimage.request.kinds import Choice, Integer, Kind, Margins, Number, Size, Switch, Text, shown
from zimage.request.settings import Spelling
from zimage.serve.errors import ApiError
from zimage.service.limits import Limits

MAX_PIXELS = 2048 * 2048
# A masked edit has its photo's size, and an answer is held whole.
MAX_OUTPUT_PIXELS = 64_000_000
MAX_SIDE = 4096
MAX_LORAS = 8
MAX_COUNT = 10
MAX_STEPS = 100
# The largest picture has nine tiles of 1024. In tiles of 64 it would hold a GPU for hours.
MAX_TILE_STEPS = 10 * MAX_STEPS
JOB_LIMITS = Limits(MAX_STEPS, MAX_SIDE, MAX_PIXELS, MAX_TILE_STEPS, MAX_OUTPUT_PIXELS)
# Where a server that others share allows less than the command does.
LIMITS: dict[str, dict[str, Any]] = {
    "prompt": {"max_characters": 32_000},
    "negative_prompt": {"max_characters": 32_000},
    "width": {"max": MAX_SIDE},
    "height": {"max": MAX_SIDE},
    "steps": {"max": MAX_STEPS},
    "guidance": {"max": 100},
    "shift": {"max": 100},
}
# Clients send these, and they have no meaning here.
IGNORED = {"model", "quality", "style", "moderation", "user", "input_fidelity", "safety_identifier"}


def parsed_as(kind: Kind, name: str) -> BeforeValidator:
    """A form's values are all text, so numbers are read as they are from a flag."""
    return BeforeValidator(lambda typed: kind.parse(name, typed))


def _size(typed: Any) -> tuple[int, int] | None:
    if str(typed).lower() in ("", "auto"):
        return None
    if not (match := re.fullmatch(r"(\d{1,6})x(\d{1,6})", str(typed).lower())):
        raise InputError(f"size {shown(typed)} is neither auto nor WIDTHxHEIGHT, such as 1024x1024")
    width, height = map(int, match.groups())
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(f"size {typed} is past the limits: the pixels of 2048x2048, and {MAX_SIDE} a side")
    return Size().check("width", width), Size().check("height", height)


class LoraField(BaseModel):
    name: str
    strength: Annotated[float, parsed_as(LORA_STRENGTH, "strength")] = 1


def _loras(typed: Any) -> list[Any]:
    """A form sends the list as JSON, and a LoRA at its full strength may be only its name."""
    try:
        loras = json.loads(typed) if isinstance(typed, str) else typed
    except (ValueError, RecursionError):
        loras = None
    if not isinstance(loras, list):
        raise InputError('loras must be a list such as [{"name": "film", "strength": 0.8}]')
    return [{"name": lora} if isinstance(lora, str) else lora for lora in loras]


LowerCase = BeforeValidator(lambda typed: str(typed).lower())


class OpenAiFields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    n: Annotated[int, parsed_as(Integer(1, MAX_COUNT), "n")] = 1
    size: Annotated[tuple[int, int] | None, BeforeValidator(_size, json_schema_input_type=str)] = None
    background: Annotated[Literal["auto", "opaque"], LowerCase] = "auto"
    output_format: Annotated[Literal["png", "jpeg", "webp"], LowerCase] = "png"
    output_compression: Annotated[int | None, parsed_as(Integer(0, 100), "output_compression")] = None
    response_format: Annotated[Literal["b64_json", "url"], LowerCase] = "b64_json"
    stream: bool = False
    partial_images: Annotated[int, parsed_as(Integer(0, 3), "partial_images")] = 0
    loras: Annotated[list[LoraField], BeforeValidator(_loras), Field(max_length=MAX_LORAS)] = []

    @model_validator(mode="before")
    @classmethod
    def _without_what_means_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise InputError('the body is not an object, such as {"prompt": "a cat"}')
        return {name: value for name, value in fields.items() if value is not None and name not in IGNORED}

    @classmethod
    def read(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _first_fault(error) from None

    def lora_strengths(self) -> dict[str, float]:
        strengths = {lora.name: lora.strength for lora in self.loras}
        if len(strengths) < len(self.loras):
            raise ApiError("loras names a LoRA twice; keep one", "loras")
        return strengths

    def settings(self) -> dict[str, Any]:
        """Returns the request's words and numbers, under their own names."""
        settings: dict[str, Any] = {}
        if self.size:
            settings["width"], settings["height"] = self.size
        for name, spelling in FIELDS.items():
            if (value := getattr(self, name)) is None:
                continue
            earlier = settings.setdefault(spelling.setting.name, value)
            if earlier != value:
                raise ApiError(f"{name} contradicts another field; keep one", name)
        if not str(settings.get("prompt", "")).strip():
            raise ApiError("there is no prompt; say what to draw", "prompt")
        return settings


def limited(spelling: Spelling) -> Spelling:
    """Returns a field that takes only what the server allows."""
    setting = spelling.setting
    if setting.name not in LIMITS:
        return spelling
    kind = replace(setting.kind, **LIMITS[setting.name])  # type: ignore[type-var]
    return replace(spelling, setting=replace(setting, kind=kind))


def _field(spelling: Spelling) -> Any:
    spelling = limited(spelling)
    setting, kind = spelling.setting, spelling.kind
    schema = {}
    written_as: Any = list[float]
    if isinstance(kind, Integer | Number):
        written_as = int if isinstance(kind, Integer) else float
        schema = {"minimum": kind.min, "maximum": kind.max}
    elif isinstance(kind, Text | Choice):
        written_as = Literal[tuple(kind.titles)] if isinstance(kind, Choice) else str
    elif isinstance(kind, Margins):
        written_as = list[int]
    elif isinstance(kind, Switch):
        written_as = bool
    validator = BeforeValidator(spelling.parse, json_schema_input_type=written_as)
    return Annotated[Any, validator], Field(None, description=setting.help, json_schema_extra=dict(schema))


ImagesBody: type[OpenAiFields] = create_model(
    "ImagesBody", __base__=OpenAiFields, **{name: _field(spelling) for name, spelling in FIELDS.items()}
)


def _first_fault(error: ValidationError) -> ApiError:
    fault = error.errors(include_url=False, include_input=False)[0]
    param = str(fault["loc"][0])[:40] if fault["loc"] else None
    if fault["type"] == "extra_forbidden":
        return ApiError(f"{param!r} is not a parameter of this endpoint", param, code="unknown_parameter")
    if own := fault.get("ctx", {}).get("error"):
        return ApiError(str(own), param)
    return ApiError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}", param)


def request_schema(form: bool) -> dict[str, Any]:
    """Returns OpenAPI's description of a body. The routes read their bodies themselves, so FastAPI cannot tell."""
    schema = ImagesBody.model_json_schema()
    schema["properties"]["loras"] = {"type": "array", "items": schema.pop("$defs")["LoraField"], "maxItems": MAX_LORAS}
    schema["properties"] |= {name: {"description": "It is ignored."} for name in sorted(IGNORED)}
    if form:
        schema["properties"] |= {
            name: {"type": "string", "format": "binary"} for name in ("image", "mask", "control_image")
        }
    content = {"multipart/form-data" if form else "application/json": {"schema": schema | {"required": ["prompt"]}}}
    return {"requestBody": {"required": True, "content": content}}
