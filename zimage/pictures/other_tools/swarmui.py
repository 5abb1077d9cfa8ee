"""SwarmUI's JSON. SwarmUI draws with ComfyUI, whose samplers and schedulers these are."""

import re
from collections.abc import Mapping
from typing import Any

from zimage.pictures.other_tools.comfyui.prompts import unescaped
from zimage.pictures.other_tools.recipe import Recipe
from zimage.pictures.other_tools.rules import (
    NO_EFFECT,
    READ_BY_MODULE,
    Differs,
    NamesFile,
    Only,
    Sets,
    Table,
    apply_table,
    is_one_of,
)
from zimage.request.kinds import shown

TOOL = "SwarmUI"
KEY = "sui_image_params"
DESCRIPTIONS = (
    *("swarm_version", "aspectratio", "sidelength", "automaticvae", "images", "batchsize", "personalnote"),
    *("imageformat", "donotsave", "donotsaveintermediates", "nopreviews", "noseedincrement", "wildcardseed*"),
)
TABLE: Table = {
    "prompt": Sets("prompt"),
    "negativeprompt": Sets("negative_prompt"),
    "seed": Sets("seed"),
    "steps": Sets("steps"),
    "cfgscale": Sets("guidance"),
    "width": Sets("width"),
    "height": Sets("height"),
    "sampler": Sets("sampler"),
    "scheduler": Sets("scheduler"),
    "sigmashift": Sets("shift"),
    "model": NamesFile("diffusion_model"),
    "qwenmodel": NamesFile("llm"),
    "vae": NamesFile("vae"),
    "loras": READ_BY_MODULE,
    "loraweights": READ_BY_MODULE,
    "lorasectionconfinement": READ_BY_MODULE,
    "variationseedstrength": Only(0),
    "preferreddtype": Differs("its rounding of the weights", unless=("automatic", "default")),
    "vaetile*": Differs("its decoding in tiles"),
    # The first counts only with a strength, and SwarmUI applies no LoRA to Z-Image's text encoder.
    **dict.fromkeys(("variationseed", "loratencweights", *DESCRIPTIONS), NO_EFFECT),
}
# SwarmUI leaves out what the user did not set.
DEFAULTS = {"sampler": "euler", "scheduler": "simple", "sigmashift": 3}
# These are such as <segment:face>, <break> and [cat:dog:0.5].
PROMPT_SYNTAX = re.compile(r"<[a-z]+[:>\[/]|\[[^\[\]:|]*[:|]")


def read(fields: Mapping[str, Any]) -> Recipe:
    recipe = Recipe(TOOL)
    apply_table(TABLE, {**DEFAULTS, **fields}, recipe)
    recipe.require("steps", "guidance", "width", "height")
    _read_loras(fields, recipe)
    if not recipe.uses_negative_prompt:
        recipe.settings.pop("negative_prompt", None)
    for setting, name in (("prompt", "prompt syntax"), ("negative_prompt", "negative prompt syntax")):
        if text := recipe.settings.get(setting):
            recipe.settings[setting] = unescaped(text)
            if syntax := PROMPT_SYNTAX.search(text):
                example = shown(text[syntax.start() :])
                recipe.refuse(name, f"{name}, which zimage would draw as words: {example}", setting)
    return recipe


def _read_loras(fields: Mapping[str, Any], recipe: Recipe) -> None:
    names, weights = _items(fields.get("loras")), _items(fields.get("loraweights"))
    for index, name in enumerate(names):
        recipe.add_lora(name, weights[index] if index < len(weights) else 1)
    # These two sections stand for the whole picture.
    if not all(is_one_of(section, (0, -1)) for section in _items(fields.get("lorasectionconfinement"))):
        recipe.refuse("lorasectionconfinement", "a LoRA that applies to only a part of the picture", "loras")


def _items(value: Any) -> list[Any]:
    """A list is written as JSON, or as one text with commas."""
    if isinstance(value, list):
        return value
    return str(value).split(",") if value else []
