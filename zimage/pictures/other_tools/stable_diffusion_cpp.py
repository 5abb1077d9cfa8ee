"""stable-diffusion.cpp's text. Newer versions end it with a JSON object, which has what the text leaves out."""

import re
from collections.abc import Mapping
from typing import Any

from zimage.pictures.other_tools.parameters import Parameters, parse_json, read_prompts, read_size
from zimage.pictures.other_tools.recipe import SAMPLERS_THAT_ADD_NOISE, Recipe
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
    is_one_of,
)
from zimage.request.kinds import shown

TOOL = "stable-diffusion.cpp"
# These parts of the JSON object say what the text does.
REPEATED = (
    *("seed", "width", "height", "prompt.*", "rng", "sampler_rng", "clip_skip", "loras", "hires.*", "adetailer.*"),
    *("models.model", "models.diffusion_model", "models.llm", "models.vae"),
    *("sampling.steps", "sampling.eta", "sampling.method", "sampling.scheduler", "sampling.extra_sample_args"),
    *("sampling.guidance.txt_cfg", "sampling.guidance.distilled_guidance", "sampling.guidance.slg.*"),
)
# These are written with every picture, though they apply only to other models or to an input that is not recorded.
ALWAYS_WRITTEN = ("strength", "ip_adapter_strength", "auto_resize_ref_image", "increase_ref_index")
TABLE: Table = {
    "Steps": Sets("steps"),
    "CFG scale": Sets("guidance"),
    "Seed": Sets("seed"),
    "Size": READ_BY_MODULE,
    "Sampler": READ_BY_MODULE,
    "Custom Sigmas": READ_BY_MODULE,
    "Eta": READ_BY_MODULE,
    "Model": NamesFile("diffusion_model"),
    "Unet": NamesFile("diffusion_model"),
    "TE": NamesFile("llm"),
    "VAE": NamesFile("vae"),
    "RNG": Differs("noise that was made without --rng cpu", unless=("cpu",)),
    **dict.fromkeys(("Version", "Guidance", "Clip skip", "Sampler RNG"), NO_EFFECT),
    "SDCPP.sampling.flow_shift": READ_BY_MODULE,
    "SDCPP.sampling.custom_sigmas": READ_BY_MODULE,
    "SDCPP.schema": Only("sdcpp.image.params/v1"),
    "SDCPP.mode": Only("img_gen"),
    "SDCPP.sampling.shifted_timestep": Only(0),
    "SDCPP.sampling.guidance.img_cfg": NO_EFFECT,
    "SDCPP.vae_tiling.*": Differs("its decoding in tiles"),
    **{f"SDCPP.{name}": NO_EFFECT for name in ("generator.*", "control_strength", *REPEATED, *ALWAYS_WRITTEN)},
}
# As in AUTOMATIC1111, brackets weight the words between them.
PROMPT_SYNTAX = re.compile(r"[(\[]|\bBREAK\b")
# Its sgm_uniform ends at another level than ComfyUI's, which is the one that zimage has.
SCHEDULERS = ("discrete", "simple", "kl_optimal", "beta")
# It has this shift for the base model too.
DEFAULT_SHIFT = 3


def read(parameters: Parameters) -> Recipe:
    fields: dict[str, Any] = dict(parameters.fields)
    if "SDCPP" in fields:
        fields |= flattened({"SDCPP": parse_json(fields.pop("SDCPP"), "SDCPP")})
    recipe = Recipe(TOOL)
    apply_table(TABLE, fields, recipe)
    read_prompts(parameters, recipe, PROMPT_SYNTAX)
    read_size(fields.get("Size", ""), recipe)
    sampler, _, scheduler = fields.get("Sampler", "").partition(" ")
    recipe.set("sampler", sampler)
    # "inf" stands for the sampler's own default.
    usual_eta = (0, "inf", 1) if recipe.settings.get("sampler") in SAMPLERS_THAT_ADD_NOISE else (0, "inf")
    Only(*usual_eta).apply(recipe, "Eta", fields.get("Eta", 0))
    if sigmas := fields.get("SDCPP.sampling.custom_sigmas") or fields.get("Custom Sigmas"):
        _read_sigmas(sigmas, recipe)
    else:
        _read_schedule(scheduler or "discrete", fields, recipe)
    return recipe


def _read_schedule(scheduler: str, fields: Mapping[str, Any], recipe: Recipe) -> None:
    shift = fields.get("SDCPP.sampling.flow_shift")
    recipe.set("shift", DEFAULT_SHIFT if shift is None else shift)
    if scheduler in SCHEDULERS:
        recipe.set("scheduler", scheduler)
    else:
        recipe.need("scheduler", f"zimage does not have {TOOL}'s {shown(scheduler)}")


def _read_sigmas(sigmas: Any, recipe: Recipe) -> None:
    """It takes the sigmas as they are, which is a shift of 1."""
    recipe.settings.pop("steps", None)
    recipe.set("shift", 1)
    recipe.set("sigmas", sigmas)
    if not is_one_of(str(sigmas).rstrip("] ").rpartition(",")[2], (0,)):
        recipe.need("sigmas", f"the recorded ones, {shown(sigmas)}, stop before 0")
    elif recipe.settings.get("sigmas", [1])[0] < 1:
        recipe.set("denoise", 1)  # As in ComfyUI, the noise is scaled to the first sigma.
