"""Settings as the page's form holds them: every value is text, since a JavaScript number could not hold every seed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zimage.pictures.metadata import IMAGE_SETTINGS, Record, request_of, unknown_keys
from zimage.pictures.other_tools.recipe import Recipe
from zimage.request.dialects import Dialect
from zimage.request.kinds import Choice, Switch
from zimage.request.request import CONTROL_STRENGTH, MASKED_STRENGTH, Request
from zimage.serve import uploads
from zimage.serve.bodies import ImagesBody, OpenAiFields
from zimage.serve.errors import ApiError, page_label

LoraNamer = Callable[[str], str]
# Where a slider stands while its setting is left out.
SLIDER_DEFAULTS = {
    "strength": Request.settings()["strength"].default,
    "masked_strength": MASKED_STRENGTH,
    "control_strength": CONTROL_STRENGTH,
}


def form_fields() -> list[dict[str, Any]]:
    settings = Request.settings()
    # The page's masks are white on black. It needs `mask_marks` only while it reads one from a file.
    plain = (each for each in settings.values() if each.kind.is_plain and each.name != "mask_marks")
    return [
        {
            "name": each.as_field.name,
            "label": page_label(each.as_field.name),
            "help": each.help,
            "needs": [settings[name].as_field.name for name in each.needs_one_of],
            "switch": isinstance(each.kind, Switch),
            "choices": each.kind.titles if isinstance(each.kind, Choice) else None,
        }
        for each in plain
    ]


def body_of(upload: uploads.Upload) -> OpenAiFields:
    """The settings come as one field of JSON, because a browser changes the line breaks in a plain field."""
    if upload.fields.keys() != {"settings"} or not isinstance(upload.fields["settings"], str):
        raise ApiError("the form must have the settings as JSON, in its one field `settings`")
    return ImagesBody.read(uploads.parse_json(upload.fields["settings"]))


def of_record(record: Record, lora_name: LoraNamer) -> dict[str, Any]:
    loras = [(lora["name"], lora.get("strength", 1)) for lora in record.get("loras", [])]
    sources = {key: record[key]["sha256"] for key in IMAGE_SETTINGS if key in record}
    return _settings(request_of(record), loras, lora_name, sources) | {"lacking": unknown_keys(record)}


def of_recipe(recipe: Recipe, lora_name: LoraNamer) -> dict[str, Any]:
    lacking = [f"`{name}` ({reason})" for name, reason in recipe.needed.items()]
    lacking += [*(each.description for each in recipe.refused.values()), *recipe.differences]
    settings = _settings(recipe.request(), recipe.loras, lora_name, {})
    return settings | {"lacking": [Dialect.PAGE.respell(each) for each in lacking]}


def of_request(request: Request, lora_name: LoraNamer) -> dict[str, Any]:
    loras = [(lora.source.name, lora.strength) for lora in request.loras or ()]
    return _settings(request, loras, lora_name, {key: image.sha256 for key, image in request.images.items()})


def _settings(
    request: Request, loras: Sequence[tuple[str, Any]], lora_name: LoraNamer, sources: Mapping[str, str]
) -> dict[str, Any]:
    """`sources` has the hash of each picture that it is made from."""
    settings = Request.settings()
    spellings = {name: settings[name].as_field for name in request.given() if settings[name].kind.is_plain}
    return {
        "fields": {spelling.name: spelling.typed(getattr(request, name)) for name, spelling in spellings.items()},
        "loras": [{"name": lora_name(name), "strength": str(strength)} for name, strength in loras],
        "sources": {settings[name].as_field.name: sha256 for name, sha256 in sources.items()},
    }
