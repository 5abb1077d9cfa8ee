"""Another tool's picture. All that keeps it from being drawn is told at once."""

import shlex
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from zimage.cli.defaults import with_defaults
from zimage.cli.from_picture.flags import Flags, asking_for, dropped_settings, is_default_file, plain, with_files
from zimage.errors import InputError
from zimage.notices import tell
from zimage.pictures.metadata import IMAGE_SETTINGS
from zimage.pictures.other_tools.comfyui import reading as comfyui
from zimage.pictures.other_tools.recipe import Recipe
from zimage.pictures.reading import decode
from zimage.request.folders import NamedFiles
from zimage.request.inputs import InputLora
from zimage.request.kinds import MAX_STEPS
from zimage.request.lora_tags import split_tags
from zimage.request.model import ModelSpec
from zimage.request.request import REPLACES, Request

MAX_LISTED = 30
MODULE_SETTINGS = ("llm", "vae")
OUR_NODE = (
    "To run the graph as it is, use zimage's node in ComfyUI. The command zimage comfyui install FOLDER adds it, and "
    "docs/comfyui.md explains it."
)


def from_recipes(path: Path, recipes: list[Recipe], flags: Flags) -> tuple[Request, ModelSpec]:
    recipe = _after_without(_chosen(path, recipes, flags), recipes, flags)
    spec, missing = _model(recipe, flags)
    loras, missing_loras = _loras(recipe, flags)
    needed = [f"`{name}`: {reason}" for name, reason in recipe.needed.items() if not _is_settled(name, flags)]
    faults = []
    if missing := [*needed, *missing, *missing_loras]:
        faults.append(asking_for(path, missing))
    if refused := {name: each.description for name, each in recipe.refused.items() if not flags.gives(each.setting)}:
        faults.append(_refusal(path, refused))
    needs_other_nodes = refused or recipe.needed.keys() - set(IMAGE_SETTINGS)
    if faults and needs_other_nodes and recipe.tool == comfyui.TOOL:
        faults.append(OUR_NODE)
    if faults:
        raise InputError("\n".join(faults))

    request = recipe.request()
    if flags.gives("prompt"):
        request = replace(request, tags_as_words=None)
    request = request.overridden({"loras": loras} | _size_of_picture(recipe, flags) | flags.request.given())
    _tell_of_replaced_loras(recipe, flags)
    if recipe.differences:
        tell(f"The picture may differ from {recipe.tool}'s: zimage cannot repeat {', or '.join(recipe.differences)}.")
    return request, spec


def _chosen(path: Path, recipes: list[Recipe], flags: Flags) -> Recipe:
    """A graph that saves several pictures writes the same metadata into each."""
    without = set(map(plain, flags.without))
    left = [each for each in recipes if not (each.saved_by and plain(each.saved_by) in without)]
    if len(left) != 1:
        savers = ", ".join(shlex.quote(each.saved_by or "") for each in recipes)
        raise InputError(
            f"the graph in {path} saves different pictures with the nodes {savers}. zimage inspect shows the settings "
            "of each. Drop all but one with --without NAME."
        )
    return left[0]


def _after_without(recipe: Recipe, recipes: list[Recipe], flags: Flags) -> Recipe:
    """Returns the recipe without what `--without` names."""
    # A refused field may share a setting's name. Dropping the field must not drop that setting.
    not_settings = {plain(name) for name in (*recipe.refused, *(each.saved_by for each in recipes)) if name}
    recorded = {*recipe.settings, *recipe.needed, *recipe.files, *recipe.passed_over}
    if recipe.loras:
        recorded.add("loras")
    if "denoise" in recorded:
        recorded.add("strength")
    without = set(map(plain, flags.without))
    dropped = dropped_settings([name for name in flags.without if plain(name) not in not_settings], recorded)
    if "strength" in dropped:  # A photo means nothing without it.
        dropped.add("init_image")

    settings = {name: value for name, value in recipe.settings.items() if name not in dropped}
    if "steps" in settings and "denoise" in recipe.settings and ("denoise" in dropped or flags.gives("strength")):
        # The recorded steps are only the end of the schedule. Without `denoise`, `steps` is the whole of it.
        settings["steps"] = min(int(settings["steps"] / recipe.settings["denoise"]), MAX_STEPS)
    return replace(
        recipe,
        settings=settings,
        files={setting: name for setting, name in recipe.files.items() if setting not in dropped},
        loras=[] if "loras" in dropped else recipe.loras,
        needed={name: reason for name, reason in recipe.needed.items() if name not in dropped},
        refused={
            name: each
            for name, each in recipe.refused.items()
            if plain(name) not in without and each.setting not in dropped
        },
    )


def _is_settled(setting: str, flags: Flags) -> bool:
    """Returns whether a flag gives the setting, or another that takes its place."""
    return flags.gives(setting) or any(flags.gives(other) for other in REPLACES if setting in REPLACES[other])


def _model(recipe: Recipe, flags: Flags) -> tuple[ModelSpec, list[str]]:
    """Forge does not say which of its modules is the text encoder and which the VAE, but their folders do."""
    usual = with_defaults(flags.spec, finds_files=False)
    modules, unplaced = {}, list(recipe.modules)
    for setting in MODULE_SETTINGS:
        folder = NamedFiles.within(usual.models_dir, setting)
        fitting = [name for name in unplaced if folder.search(name) or is_default_file(usual, setting, name)]
        if fitting:
            modules[setting] = fitting[0]
            unplaced.remove(fitting[0])
    spec, missing = with_files(flags, modules | recipe.files)
    open_settings = [setting for setting in MODULE_SETTINGS if setting not in modules]
    if len(unplaced) > sum(map(flags.gives, open_settings)):
        either = " or ".join(f"`{setting}`" for setting in open_settings or MODULE_SETTINGS)
        missing += [f"{either} {name}" for name in unplaced]
    return spec, missing


def _loras(recipe: Recipe, flags: Flags) -> tuple[tuple[InputLora, ...], list[str]]:
    """Returns the picture's LoRAs. If any is missing, it returns a line for every one, since `--lora` replaces all."""
    if flags.request.loras is not None:
        return (), []
    files = [flags.loras.search(lora.name) for lora in recipe.loras]
    if None in files or "loras" in recipe.needed:
        notes = ["  (found, but give it too if you give the others)" if file else "" for file in files]
        return (), [f"`loras` {lora}{note}" for lora, note in zip(recipe.loras, notes, strict=True)]
    # A tag in a new prompt takes the place of the same LoRA.
    tagged = {flags.loras.search(name) for name in split_tags(flags.request.prompt or "")[1]}
    pairs = zip(files, recipe.loras, strict=True)
    return tuple(InputLora(file, lora.strength) for file, lora in pairs if file and file not in tagged), []


def _tell_of_replaced_loras(recipe: Recipe, flags: Flags) -> None:
    if flags.request.loras is None:
        return
    given = {name for lora in flags.request.loras for name in lora.names}
    # A Windows path takes both kinds of slash.
    if replaced := [lora for lora in recipe.loras if PureWindowsPath(lora.name).name not in given]:
        tell(f"--lora takes the place of the picture's {', '.join(map(str, replaced))}.")


def _size_of_picture(recipe: Recipe, flags: Flags) -> dict[str, Any]:
    """ComfyUI draws at a picture's own size, where zimage would shrink a large one."""
    setting, images = recipe.size_from, flags.request.images
    if setting is None or setting not in images or flags.gives("width") or flags.gives("height"):
        return {}
    width, height = map(comfyui.whole_latents, decode(setting, images[setting]).image.size)
    recipe.check_sides(width, height)
    return {"width": width, "height": height}


def _refusal(path: Path, refused: dict[str, str]) -> str:
    names = list(refused)[:MAX_LISTED]
    lines = [f"{path} was made with these, which zimage lacks:", *(f"  {refused[name]}" for name in names)]
    if len(refused) > len(names):
        lines.append(f"  and {len(refused) - len(names)} more")
    flags = " ".join(f"--without {shlex.quote(name)}" for name in names)
    return "\n".join([*lines, f"To draw it without them, add {flags}"])
