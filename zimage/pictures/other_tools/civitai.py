"""Civitai's text. It is AUTOMATIC1111's, with the model and the LoRAs in a list of its own."""

from typing import Any

from zimage.errors import InputError
from zimage.pictures.other_tools import automatic1111
from zimage.pictures.other_tools.parameters import Parameters, parse_json
from zimage.pictures.other_tools.recipe import Recipe
from zimage.pictures.other_tools.rules import NO_EFFECT, READ_BY_MODULE, Table, flattened
from zimage.request.kinds import shown

TOOL = "Civitai"
RESOURCES, METADATA = "Civitai resources", "Civitai metadata"
TABLE: Table = {
    RESOURCES: READ_BY_MODULE,
    "Created Date": NO_EFFECT,
    f"{METADATA}.remixOfId": NO_EFFECT,
}
TURBO = ("z image turbo", "z image turbo turbo")


def read(parameters: Parameters) -> Recipe:
    fields = dict(parameters.fields)
    if fields.get("Sampler") == "Undefined":  # The site offers no choice of sampler for this model.
        del fields["Sampler"]
    if METADATA in fields:
        fields |= flattened({METADATA: parse_json(fields.pop(METADATA), METADATA)})
    resources = parse_json(fields.get(RESOURCES, "[]"), RESOURCES)
    if not isinstance(resources, list) or not all(isinstance(each, dict) for each in resources):
        raise InputError(f"{RESOURCES} is not a list of models")
    recipe = automatic1111.read(parameters._replace(fields=fields), {**automatic1111.TABLE, **TABLE}, TOOL)
    loras = []
    for resource in resources:
        kind = _kind(resource)
        if kind in ("lora", "lycoris", "locon", "dora"):
            loras.append(resource)
        elif kind == "checkpoint":
            _read_checkpoint(resource, recipe)
        else:
            recipe.refuse(_name(resource), f"the {shown(kind)} {shown(_name(resource))}")
    # An extension of Forge writes this list too. The prompt's tags then name the same LoRAs, by their files.
    if not recipe.tag_count:
        for lora in loras:
            recipe.add_lora(_name(lora), lora.get("weight", 1))
    elif len(loras) > recipe.tag_count:
        recipe.need("loras", f"the prompt has no tag for some of {shown(', '.join(map(_name, loras)))}")
    return recipe


def _kind(resource: dict[str, Any]) -> str:
    """Newer pictures have the kind only in an identifier such as urn:air:zimageturbo:lora:civitai:1@2."""
    parts = str(resource.get("air")).split(":")
    return str(resource.get("type", parts[3] if len(parts) > 3 else "resource")).lower()


def _name(resource: dict[str, Any]) -> str:
    return str(resource.get("modelName") or f"Civitai model {resource.get('modelVersionId') or resource.get('air')}")


def _read_checkpoint(resource: dict[str, Any], recipe: Recipe) -> None:
    """The published Turbo is our default model, so it needs no file."""
    title = f"{_name(resource)} {resource.get('modelVersionName', '')}".strip()
    if "diffusion_model" not in recipe.files and title.lower().replace("-", " ") not in TURBO:
        recipe.set_file("diffusion_model", title)
