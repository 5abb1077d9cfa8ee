"""The model that the warm process holds, and which commands it can serve."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zimage.errors import ZImageError
from zimage.request.model import DEFAULT_MODEL, PLACEMENT_SETTINGS, ModelSpec
from zimage.service.opening import open_engine

# These choose the GPU and the model's files.
VARIABLES = ("CUDA_", "HF_", "PYTORCH_")
# One command may spell out what another leaves to the defaults, as `--from` does, so only the engine can compare these.
CHOICES = ("variant", *PLACEMENT_SETTINGS)
NOT_COMPARED = (*CHOICES, "control_net")
MODEL_SUFFIXES = (".json", ".txt", ".safetensors", ".gguf")


class HeldModel:
    def __init__(self, spec: ModelSpec) -> None:
        spec = ModelSpec.from_json(spec.to_json())  # Later commands come from other folders.
        self.engine = open_engine(spec)
        self.name = str(spec.diffusion_model or spec.model or DEFAULT_MODEL)
        self.identity = identity(spec)
        self.versions = {path: _version(path) for path in _files_of(spec, self.engine.weight_files())}
        self.control_net = _control_net_of(spec)

    def follow(self, spec: ModelSpec) -> None:
        """Loads the command's ControlNet, if it is another, and nothing else."""
        if (control_net := _control_net_of(spec)) != self.control_net:
            self.engine.replace_control_net(spec.control_net and spec.control_net.absolute())
            self.control_net = control_net

    def can_serve(self, spec: ModelSpec) -> bool:
        has_changed = any(_version(path) != version for path, version in self.versions.items())
        if has_changed or identity(spec) != self.identity:
            return False
        try:
            return self.engine.can_serve(spec)
        except ZImageError:  # The command meets the same error by itself.
            return False


def identity(spec: ModelSpec) -> dict[str, Any]:
    """Returns what must be equal for two specs to name the same files."""
    given = {name: _in_its_real_folder(value) for name, value in spec.to_json().items() if name not in NOT_COMPARED}
    return {"model": DEFAULT_MODEL} | given


def model_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name.startswith(VARIABLES)}


def _in_its_real_folder(value: Any) -> Any:
    """A file is the same from whichever folder it is named. A link keeps its own name, which pictures record."""
    if isinstance(value, str) and (path := Path(value)).is_absolute():
        return str(Path(os.path.realpath(path.parent), path.name))
    return value


def _files_of(spec: ModelSpec, weights: set[Path]) -> set[Path]:
    """Returns the weights' files, the hub's record of its branches, and what lies in a model's folder."""
    snapshots = {folder for path in weights for folder in path.parents if folder.name == "snapshots"}
    paths = weights | {branch for folder in snapshots for branch in folder.parent.glob("refs/*")}
    for name, value in spec.given().items():
        names_files = not spec.settings()[name].kind.is_plain and name not in ("control_net", "models_dir")
        if names_files and Path(value).is_absolute():
            paths |= _files_in(Path(value))
    return paths


def _files_in(named: Path) -> set[Path]:
    if named.is_file():
        return {named}
    return {path for path in (*named.glob("*"), *named.glob("*/*")) if path.suffix in MODEL_SUFFIXES}


def _control_net_of(spec: ModelSpec) -> object:
    """Returns what tells one ControlNet from another."""
    if not spec.control_net:
        return None
    named = Path(_in_its_real_folder(str(spec.control_net.absolute())))
    return named, {path: _version(path) for path in _files_in(named)}


def _version(path: Path) -> object:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino
    return None
