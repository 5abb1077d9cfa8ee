"""Finds which tool made a picture, and reads its settings."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zimage.errors import InputError
from zimage.files import reading
from zimage.pictures.metadata import Metadata
from zimage.pictures.other_tools import automatic1111, civitai, invokeai, stable_diffusion_cpp, swarmui
from zimage.pictures.other_tools.comfyui.reading import read_graph
from zimage.pictures.other_tools.parameters import Parameters, parse_json, parse_parameters
from zimage.pictures.other_tools.recipe import Recipe
from zimage.pictures.reading import exif_of

TOOLS = "ComfyUI, AUTOMATIC1111, Forge, stable-diffusion.cpp, Civitai, SwarmUI or InvokeAI"
# The largest graphs have about a tenth of this.
MAX_TEXT = 8 << 20
GRAPH_KEY = "prompt"


def is_graph_file(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def recipes_in_graph_file(path: Path) -> list[Recipe]:
    """Returns a recipe for each picture that a graph saves."""
    with reading(path, InputError), path.open("rb") as file:
        data = file.read(MAX_TEXT + 1)
    with _unreadable(path):
        document = _json_object(data, "it")
        # A request to ComfyUI's server has the graph under this key.
        inner = document.get(GRAPH_KEY)
        return read_graph(inner if isinstance(inner, dict) and "class_type" not in inner else document)


def recipes_of(metadata: Metadata, name: object) -> list[Recipe]:
    """Returns no recipe if the picture has no settings, and several if its graph saves pictures that are alike."""
    with _unreadable(name):
        # A graph says more than any text that is saved beside it.
        if graph := _graph_text(metadata):
            return _of_size(read_graph(_json_object(graph, "its graph")), metadata.image.size)
        if isinstance(text := metadata.image.info.get(invokeai.KEY), str):
            return [invokeai.read(_json_object(text, invokeai.KEY)).finish()]
        text = _limited(metadata.text or "")
        if parameters := parse_parameters(text):
            return [_from_parameters(parameters).finish()]
        if not _looks_like_json(text):
            return []
        document = _json_object(text, "its text")
        if isinstance(fields := document.get(swarmui.KEY), dict):
            return [swarmui.read(fields).finish()]
        return _of_size(read_graph(document), metadata.image.size)


@contextlib.contextmanager
def _unreadable(name: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"the settings in {name} cannot be read: {error}") from None
    except RecursionError:
        raise InputError(f"the settings in {name} cannot be read: they are nested too deeply") from None


def _from_parameters(parameters: Parameters) -> Recipe:
    if parameters.fields.get("Version") == stable_diffusion_cpp.TOOL:
        return stable_diffusion_cpp.read(parameters)
    if parameters.fields.keys() & {civitai.RESOURCES, civitai.METADATA}:
        return civitai.read(parameters)
    return automatic1111.read(parameters)


def _graph_text(metadata: Metadata) -> str | None:
    """A PNG has the graph in a text chunk. A WebP has it in an EXIF field, after `prompt:`."""
    texts = [metadata.image.info.get(GRAPH_KEY)]
    for value in exif_of(metadata.image).values():
        key, _, text = value.partition(":") if isinstance(value, str) else ("", "", "")
        if key.lower() == GRAPH_KEY:
            texts.append(text)
    return next((text for text in texts if isinstance(text, str) and _looks_like_json(text)), None)


def _looks_like_json(text: str) -> bool:
    return text.lstrip().startswith("{") and text.lstrip()[1:].lstrip().startswith('"')


def _limited(text: Any) -> Any:
    if len(text) > MAX_TEXT:
        raise InputError(f"they take more than {MAX_TEXT >> 20} MiB")
    return text


def _json_object(text: str | bytes, what: str) -> dict[str, Any]:
    document = parse_json(_limited(text), what)
    if not isinstance(document, dict):
        raise InputError(f"{what} is not a JSON object")
    return document


def _of_size(recipes: list[Recipe], size: tuple[int, int]) -> list[Recipe]:
    """Every picture that a graph saves has the whole graph, but its size may tell which one it is."""

    def is_of_another_size(recipe: Recipe) -> bool:
        sides = [recipe.settings.get("width"), recipe.settings.get("height")]
        if recipe.refused or "hires" in recipe.needed or None in sides:  # Then it could be of any size.
            return False
        return tuple(round(side * recipe.settings.get("hires", 1)) for side in sides) != size

    return [recipe for recipe in recipes if not is_of_another_size(recipe)] or recipes
