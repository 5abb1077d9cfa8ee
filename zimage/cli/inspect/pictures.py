"""How a picture was made, or what a ComfyUI graph would draw."""

import json
import shlex
from pathlib import Path
from typing import Any

from zimage.errors import InputError
from zimage.pictures.metadata import other_metadata, read_metadata
from zimage.pictures.other_tools.reading import recipes_in_graph_file, recipes_of
from zimage.pictures.other_tools.recipe import Recipe
from zimage.request.dialects import SETTINGS, Dialect


def inspect_picture(file: Path) -> tuple[dict[str, Any], list[str]]:
    image, text, record = metadata = read_metadata(file)
    others = other_metadata(image)
    try:
        recipes, fault = [] if record else recipes_of(metadata, "it"), None
    except InputError as error:
        recipes, fault = [], str(error)
    facts: dict[str, Any] = {"kind": "picture", "format": image.format, "width": image.width, "height": image.height}
    facts |= {"record": record, "parameters": text, "other_metadata": others, "why_no_recipe": fault}

    lines = [f"file      {file}: {image.format}, {image.width}x{image.height}"]
    if others:
        lines.append(f"also has  {', '.join(others)}")
    if text:
        lines.append(f"\n{text}")
    elif not (others or record):
        lines.append("It has no metadata.")
    if record:
        lines.append(f"\n{json.dumps(record, indent=1, ensure_ascii=False)}")
    if fault:
        lines.append(f"\nFor --from, {fault}.")
    return _with_recipes(facts, lines, recipes)


def inspect_graph(file: Path) -> tuple[dict[str, Any], list[str]]:
    return _with_recipes({"kind": "graph"}, [f"file      {file}: JSON"], recipes_in_graph_file(file))


def _with_recipes(facts: dict[str, Any], lines: list[str], recipes: list[Recipe]) -> tuple[dict[str, Any], list[str]]:
    for recipe in recipes:
        lines = [*lines, "", *(f"{heading:10}{text}" for heading, text in _rows(recipe) if text)]
    return facts | {"recipes": list(map(_facts, recipes))}, lines


def _facts(recipe: Recipe) -> dict[str, Any]:
    respell = Dialect.FLAGS.respell
    return {
        "tool": recipe.tool,
        "saved_by": recipe.saved_by,
        "settings": recipe.settings,
        "files": recipe.files,
        "modules": recipe.modules,
        "loras": [lora._asdict() for lora in recipe.loras],
        "needs": {name: respell(reason) for name, reason in recipe.needed.items()},
        "refused": {name: respell(each.description) for name, each in recipe.refused.items()},
        "differs": recipe.differences,
    }


def _rows(recipe: Recipe) -> list[tuple[str, str]]:
    """Returns another tool's settings, as our flags would give them."""
    settings = dict(recipe.settings)
    saver = f", in the node {recipe.saved_by}" if recipe.saved_by else ""
    rows = [("made by", recipe.tool + saver)]
    for heading, name in (("prompt", "prompt"), ("negative", "negative_prompt"), ("seed", "seed")):
        rows.append((heading, str(settings.pop(name, ""))))
    files = [_flag(name, file) for name, file in recipe.files.items()]
    files += [_flag("loras", str(lora)) for lora in recipe.loras]
    respell = Dialect.FLAGS.respell
    return [
        *rows,
        ("settings", " ".join(_flag(name, value) for name, value in settings.items())),
        ("files", " ".join(files)),
        ("modules", ", ".join(recipe.modules)),
        *(("needs", respell(f"`{name}`: {reason}")) for name, reason in recipe.needed.items()),
        *(("refused", respell(each.description)) for each in recipe.refused.values()),
        *(("differs", f"zimage cannot repeat {each}") for each in recipe.differences),
    ]


def _flag(setting: str, value: object) -> str:
    flag = SETTINGS[setting].as_flag
    if isinstance(value, bool):
        return flag.name if value else f"--no-{flag.name.removeprefix('--')}"
    return f"{flag.name} {shlex.quote(flag.typed(value))}"
