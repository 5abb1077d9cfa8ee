"""InvokeAI's JSON."""

import math
from collections.abc import Mapping
from typing import Any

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
    flattened,
)
from zimage.request.kinds import SIZE_MULTIPLE, shown

TOOL = "InvokeAI"
KEY = "invokeai_metadata"
TABLE: Table = {
    "positive_prompt": Sets("prompt"),
    "negative_prompt": Sets("negative_prompt"),
    "seed": Sets("seed"),
    "steps": Sets("steps"),
    "cfg_scale": Sets("guidance"),
    "width": Sets("width"),
    "height": Sets("height"),
    "scheduler": READ_BY_MODULE,
    "z_image_shift": READ_BY_MODULE,
    "loras": READ_BY_MODULE,
    "model.name": NamesFile("diffusion_model"),
    "qwen3_encoder.name": NamesFile("llm"),
    "vae.name": NamesFile("vae"),
    "model.base": Only("z-image"),
    "generation_mode": Only("z_image_txt2img"),
    "z_image_seed_variance_enabled": Only(False),
    "ref_images": Only([]),
    "qwen3_source.name": Differs("the text encoder and the VAE that it took from another model"),
    **dict.fromkeys(("app_version", "*.key", "*.hash", "*.base", "*.type", "z_image_seed_variance_*"), NO_EFFECT),
}


def read(metadata: Mapping[str, Any]) -> Recipe:
    fields = {name: value for name, value in flattened(metadata) if value is not None}
    recipe = Recipe(TOOL)
    apply_table(TABLE, fields, recipe)
    recipe.require("steps", "guidance", "width", "height")
    # What it calls a scheduler is a sampler. Its schedule is always our even one.
    sampler = fields.get("scheduler", "euler")
    if sampler == "euler":
        recipe.set("sampler", sampler)
    else:
        recipe.need("sampler", f"zimage does not have {TOOL}'s {shown(sampler)}")
    if fields.get("z_image_shift", "auto") != "auto":
        recipe.set("shift", fields["z_image_shift"])
    elif {"width", "height"} <= recipe.settings.keys():
        recipe.set("shift", _shift_for(recipe.settings["width"], recipe.settings["height"]))
    loras = fields.get("loras", [])
    for lora in loras if isinstance(loras, list) else [loras]:
        parts = dict(flattened(lora)) if isinstance(lora, dict) else {}
        recipe.add_lora(parts.get("model.name"), parts.get("weight"))
    return recipe


def _shift_for(width: int, height: int) -> float:
    """As in Flux, the shift's logarithm rises along a line, from 0.5 at 256 tokens to 1.15 at 4096."""
    tokens = (width // SIZE_MULTIPLE) * (height // SIZE_MULTIPLE)
    return math.exp(0.5 + (1.15 - 0.5) * (tokens - 256) / (4096 - 256))
