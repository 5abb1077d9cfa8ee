"""ComfyUI's extra_model_paths.yaml, which names more folders for each kind of model."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from zimage.errors import InputError
from zimage.files import home_expanded, reading
from zimage.request.kinds import shown

FILE_NAME = "extra_model_paths.yaml"


class ExtraFolder(NamedTuple):
    path: Path
    is_default: bool
    """Whether it is searched before ComfyUI's own folders."""


def extra_folders(file: Path, kinds: Collection[str]) -> list[ExtraFolder]:
    """Returns the folders that the file lists under any of these kinds, such as `loras`."""
    found = []
    for title, section in _sections(file).items():
        for key in ("base_path", *kinds):
            if not isinstance(section.get(key, ""), str):
                raise InputError(f"{file}: {key} of {shown(title)} is not a path; write one path a line")
        base = file.parent / os.path.expandvars(home_expanded(section.get("base_path", "")))
        lines = [line for kind in kinds for line in section.get(kind, "").splitlines() if line]
        found += [ExtraFolder(base / line, bool(section.get("is_default"))) for line in lines]
    return found


def _sections(file: Path) -> dict[object, dict]:
    import yaml

    with reading(file, InputError):
        data = file.read_bytes()
    way_out = "see extra_model_paths.yaml.example in ComfyUI's folder"
    try:
        document = yaml.safe_load(data) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{file}{place}: it is not YAML; {way_out}") from None
    if not isinstance(document, dict) or not all(isinstance(each, dict | None) for each in document.values()):
        raise InputError(f"{file} does not have sections of folders; {way_out}")
    return {title: section for title, section in document.items() if section}
