"""Tells Turbo from the base model. Their tensors are alike, so this goes by metadata, scheduler and file name."""

import re
from pathlib import Path

from zimage.checkpoint.part import SETTINGS_KEY, Part
from zimage.checkpoint.sources import Folder, Repository, read_json
from zimage.errors import CheckpointError
from zimage.request.model import BASE_MODEL, DEFAULT_MODEL, VARIANTS, ModelSpec

VARIANT_KEY = "zimage.variant"
SCHEDULER = "scheduler/scheduler_config.json"
OTHER_SCHEDULES = (
    "use_dynamic_shifting",
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "invert_sigmas",
    "shift_terminal",
    "stochastic_sampling",
)
# The base model is published under the bare name, followed only by a format.
FORMAT_WORD = r"b?f(?:p|loat)?\d+|nvfp4|mxfp8|int\d|i?q\d|w\da\d|e\dm\d\w*|convrot|scaled|mixed|[01klms]|x[sl]|nl"
BARE_NAME = re.compile(rf"z[-_ ]?image(?:[-_ .](?:{FORMAT_WORD}))*")


def find_variant(spec: ModelSpec, source: Repository, named: Part | None) -> tuple[str | None, float | None]:
    """Returns the variant and the scheduler's shift, each None if unknown. `named` is from `diffusion_model`."""
    if named and spec.diffusion_model:
        if (variant := named.metadata.get(VARIANT_KEY)) in tuple(VARIANTS):
            return variant, None
        path = spec.diffusion_model.absolute()
        folder = path if path.is_dir() else path.parent
        # The transformer of a hub folder has that folder's scheduler.
        root = folder.parent if folder.name == "transformer" else path
        if root.is_dir() and (shift := _read_shift(Folder(root))):
            return _variant_of_shift(shift), shift
        if variant := _variant_of_name(path, named):
            return variant, None
        if str(spec.model or DEFAULT_MODEL) == DEFAULT_MODEL:
            return None, None
    shift = _read_shift(source)
    if str(spec.model).lower() == BASE_MODEL.lower():
        return "base", shift
    return _variant_of_shift(shift), shift


def _variant_of_name(path: Path, part: Part) -> str | None:
    name = path.stem.lower()
    if "turbo" in name:
        return "turbo"
    # Whoever converted a file chose its name, and may have left "turbo" out.
    is_published = BARE_NAME.fullmatch(name) and SETTINGS_KEY not in part.metadata
    return "base" if is_published or re.search(r"z[-_ ]?image[-_ ]?base", name) else None


def _variant_of_shift(shift: float | None) -> str:
    return "base" if shift == VARIANTS["base"].shift else "turbo"


def _read_shift(source: Repository) -> float | None:
    path = source.first(SCHEDULER)
    settings = read_json(path)
    if others := [key for key in OTHER_SCHEDULES if settings.get(key)]:
        raise CheckpointError(
            f"{path} sets {others[0]}, but zimage reads only a fixed shift from a model's folder; "
            "remove that entry, and choose with `scheduler`"
        )
    shift = settings.get("shift")
    if shift is not None and (not isinstance(shift, int | float) or not shift > 0):
        raise CheckpointError(f"{path} has a shift of {shift!r}, but it must be a number above 0; Turbo's is 3")
    return shift
