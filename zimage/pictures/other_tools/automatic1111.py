"""The text of AUTOMATIC1111 and Forge, and our own where a picture has lost its record."""

import math
import re
from collections.abc import Mapping

from zimage.pictures.other_tools.parameters import Parameters, read_prompts, read_size
from zimage.pictures.other_tools.recipe import MAX_NAME_CHARACTERS, Recipe
from zimage.pictures.other_tools.rules import (
    NO_EFFECT,
    READ_BY_MODULE,
    Differs,
    NamesFile,
    Only,
    Sets,
    Table,
    apply_table,
)
from zimage.request.kinds import shown

TOOL = "Forge"
TABLE: Table = {
    "Steps": Sets("steps"),
    "Sampler": Sets("sampler"),
    "Schedule type": READ_BY_MODULE,
    "CFG scale": Sets("guidance"),
    "Shift": Sets("shift"),
    "Seed": Sets("seed"),
    "Size": READ_BY_MODULE,
    "Model": NamesFile("diffusion_model"),
    "VAE": NamesFile("vae"),
    "Module 1": READ_BY_MODULE,
    "Module 2": READ_BY_MODULE,
    "Lora hashes": READ_BY_MODULE,
    "Hashes": READ_BY_MODULE,
    "Emphasis": READ_BY_MODULE,
    "Denoising strength": READ_BY_MODULE,
    "Hires upscale": Sets("hires"),
    "Hires resize": READ_BY_MODULE,
    "Hires steps": Sets("hires_steps"),
    "Hires sampler": Sets("hires_sampler"),
    "Hires schedule type": READ_BY_MODULE,
    "Hires CFG Scale": READ_BY_MODULE,
    "Hires Shift": READ_BY_MODULE,
    "Hires upscaler": Only("Lanczos"),
    "Hires Module 1": Only("Use same choices"),
    "Beta schedule alpha": Only(0.6),
    "Beta schedule beta": Only(0.6),
    "RNG": Differs("noise that was made on a GPU", unless=("CPU",)),
    "Diffusion in Low Bits": Differs("its rounding of the weights", unless=("Automatic", "Automatic (fp16 LoRA)")),
    **dict.fromkeys(("Version", "User", "Clip skip", "* hash", "TI hashes"), NO_EFFECT),
    # An extension for wildcards writes these. The prompt is the text that it made of them.
    **dict.fromkeys(("Template", "Negative Template"), NO_EFFECT),
    # Only zimage writes these.
    "Denoise": Sets("denoise"),
    "Hires seed": Sets("hires_seed"),
    "NAG scale": Sets("nag"),
    "Progressive": Sets("progressive"),
    "Step cache": Sets("cache"),
    "Variety": Sets("variety"),
}
# Brackets weight the words between them, or change them from step to step. The two words split a prompt.
PROMPT_SYNTAX = re.compile(r"[(\[]|\b(?:BREAK|AND)\b")
# Our `discrete` is within 0.001 of these before the shift.
NEARLY_DISCRETE = ("Automatic", "Uniform")
MAX_STRENGTH = 0.999


def read(parameters: Parameters, table: Table = TABLE, tool: str = TOOL) -> Recipe:
    fields, recipe = parameters.fields, Recipe(tool)
    apply_table(table, fields, recipe)
    read_prompts(parameters, recipe, None if fields.get("Emphasis") == "None" else PROMPT_SYNTAX)
    if "Size" in fields:
        read_size(fields["Size"], recipe)
    recipe.modules = [fields[label][:MAX_NAME_CHARACTERS] for label in ("Module 1", "Module 2") if fields.get(label)]
    sampler, schedule = fields.get("Sampler", ""), fields.get("Schedule type")
    _read_schedule(schedule, sampler, "scheduler", recipe)
    _read_schedule(fields.get("Hires schedule type"), fields.get("Hires sampler", sampler), "hires_scheduler", recipe)
    # Our hires pass shares these with the first pass.
    for label, first_label in (("Hires CFG Scale", "CFG scale"), ("Hires Shift", "Shift")):
        if label in fields:
            Only(fields.get(first_label)).apply(recipe, label, fields[label])
    _check_lora_count(fields, recipe)
    if "Hires upscale" in fields or "Hires resize" in fields:
        _read_hires(fields, recipe)
    elif "Denoising strength" in fields:
        _read_photo(fields["Denoising strength"], recipe)
    if "RNG" not in fields:  # AUTOMATIC1111 leaves it out for its default, which is the GPU.
        recipe.differ("its noise, whose source is not recorded")
    return recipe


def _read_schedule(title: str | None, sampler: str, setting: str, recipe: Recipe) -> None:
    if title == "Automatic" and sampler.startswith("DPM++"):
        recipe.need(setting, "with a DPM++ sampler, Forge's Automatic is Karras or Exponential, which zimage lacks")
    elif title in NEARLY_DISCRETE:
        recipe.set(setting, "discrete")
        recipe.differ(f"the last digits of its {title} schedule")
    elif title == "KL Optimal":
        recipe.need(setting, "Forge's KL Optimal is not ComfyUI's, which is the one that zimage has")
    elif title is not None:
        recipe.set(setting, title)


def _check_lora_count(fields: Mapping[str, str], recipe: Recipe) -> None:
    """Some tools list a LoRA's hash, but leave its tag, and so its strength, out of the prompt."""
    for label, mark in (("Lora hashes", ":"), ("Hashes", '"lora:')):
        if fields.get(label, "").lower().count(mark) > recipe.tag_count:
            recipe.need("loras", f"the prompt has no tag for some of those in {label}, {shown(fields[label])}")


def _read_hires(fields: Mapping[str, str], recipe: Recipe) -> None:
    settings = recipe.settings
    if "Hires resize" in fields:
        _read_hires_size(fields["Hires resize"], recipe)
    if "Denoising strength" in fields:
        recipe.set("hires_strength", fields["Denoising strength"])
    # The refining starts again from the picture's seed, and takes all of the steps.
    for name in ("steps", "seed"):
        if name in settings:
            settings.setdefault(f"hires_{name}", settings[name])


def _read_hires_size(size: str, recipe: Recipe) -> None:
    enlarged = Recipe(TOOL)
    read_size(size, enlarged)
    sides = [side for side in ("width", "height") if side in enlarged.settings and side in recipe.settings]
    scales = [enlarged.settings[side] / recipe.settings[side] for side in sides]
    if len(scales) == 2 and scales[0] == scales[1]:
        recipe.set("hires", scales[0])
    else:
        recipe.need("hires", f"it was enlarged to {shown(size)}, which is not the first picture's shape")


def _read_photo(strength: str, recipe: Recipe) -> None:
    recipe.need("init_image", "the photo that it started from")
    if "denoise" in recipe.settings:
        return
    recipe.set("strength", strength)
    if {"strength", "steps"} <= recipe.settings.keys():
        # Forge runs only the last of its steps, and starts them as ComfyUI does.
        whole = recipe.settings["steps"]
        steps = steps_at_strength(recipe.settings.pop("strength"), whole)
        recipe.settings |= {"steps": steps, "denoise": _denoise(steps, whole)}


def steps_at_strength(strength: float, whole: int) -> int:
    """For a photo, AUTOMATIC1111 runs the whole steps that fit into the strength, and one more."""
    return int(min(strength, MAX_STRENGTH) * whole) + 1


def _denoise(steps: int, whole: int) -> float:
    """Returns the denoise that makes these steps the end of a schedule of `whole`, however the division rounds."""
    denoise = steps / whole
    return denoise if int(steps / denoise) == whole else math.nextafter(denoise, 0)
