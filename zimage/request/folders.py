"""Files by bare name, in a folder such as ComfyUI's `models`. A name is looked up in a listing, and is never a path."""

import difflib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from zimage.errors import InputError, UnknownModelError
from zimage.request import extra_model_paths
from zimage.request.kinds import shown

SUFFIXES = (".safetensors", ".sft", ".gguf")
YAML_SUFFIXES = (".yaml", ".yml")
# Where ComfyUI keeps each setting's files. These are also the keys of its extra_model_paths.yaml.
SUBFOLDERS = {
    "diffusion_model": ("diffusion_models", "unet", "checkpoints"),
    "llm": ("text_encoders", "clip", "checkpoints"),
    "vae": ("vae", "checkpoints"),
    "control_net": ("model_patches", "controlnet"),
    "loras": ("loras",),
}
# Where Stability Matrix, Forge and SwarmUI keep them, if that differs.
OTHER_SUBFOLDERS = {
    "diffusion_model": ("DiffusionModels", "StableDiffusion", "Stable-diffusion", "Stable-Diffusion"),
    "llm": ("TextEncoders", "text_encoder"),
    "vae": ("VAE",),
    "control_net": ("ModelPatches", "ControlNet"),
    "loras": ("Lora", "LyCORIS"),
}


def models_folder_of(given: Path) -> Path:
    """People name a tool's models folder, the folder above that, or ComfyUI's extra_model_paths.yaml."""
    if given.suffix in YAML_SUFFIXES and given.is_file():
        return given
    if not given.is_dir():
        raise InputError(f"`models_dir` {given} is neither a folder nor ComfyUI's {extra_model_paths.FILE_NAME}")
    return next((given / name for name in ("models", "Models") if (given / name).is_dir()), given)


@dataclass(frozen=True)
class NamedFiles:
    setting: str
    folders: tuple[Path, ...] = ()

    @staticmethod
    def within(models: Path | None, setting: str) -> "NamedFiles":
        """`models` is what `models_folder_of` returns."""
        if models is None:
            return NamedFiles(setting)
        # In ComfyUI's folder, extra_model_paths.yaml lies beside `models`.
        if models.is_file():
            models, paths_file = models.parent / "models", models
        else:
            comfyui = models.absolute().parent if models.absolute().name == "models" else models
            paths_file = comfyui / extra_model_paths.FILE_NAME
        extra = extra_model_paths.extra_folders(paths_file, SUBFOLDERS[setting]) if paths_file.is_file() else []
        first = [each.path for each in reversed(extra) if each.is_default]
        own = [models / name for name in (*SUBFOLDERS[setting], *OTHER_SUBFOLDERS[setting])]
        last = [each.path for each in extra if not each.is_default]
        return NamedFiles(setting, (*first, *own, *last))

    def listing(self) -> dict[str, Path]:
        """Returns each file by its path within its folder, without the ending unless another has the same name."""
        by_path: dict[PurePosixPath, Path] = {}
        for folder in self.folders:
            for file in files_in(folder, SUFFIXES):
                # As in ComfyUI, a file hides its namesake in a later folder.
                by_path.setdefault(PurePosixPath(file.relative_to(folder).as_posix()), file)
        found: dict[str, Path] = {}
        for path, file in by_path.items():
            bare = str(path.with_suffix(""))
            if bare.isprintable():  # A name that is not UTF-8 could not be typed or sent.
                found.setdefault(str(path) if bare in found else bare, file)
        return found

    def search(self, name: str) -> Path | None:
        """The name may have the ending or not. It needs its subfolder only if two files share it."""
        wanted = "/" + name.replace("\\", "/")
        listing = self.listing()
        if name in listing:
            return listing[name]
        matches = [
            file
            for key, file in listing.items()
            if any(f"/{key.removesuffix(file.suffix)}{ending}".endswith(wanted) for ending in ("", file.suffix))
        ]
        exact = [file for file in matches if any(file == folder / wanted[1:] for folder in self.folders)]
        # Stability Matrix links one file into the folders of several tools.
        distinct = list({file.resolve(): file for file in exact or matches}.values())
        if len(distinct) > 1:
            names = " or ".join(key for key, file in listing.items() if file in distinct[:2])
            raise InputError(f"`{self.setting}` names {shown(name)}, which could be {names}; say which")
        return distinct[0] if distinct else None

    def find(self, name: str) -> Path:
        if file := self.search(name):
            return file
        close = difflib.get_close_matches(name[:200], self.listing(), 1)
        way_out = f"the nearest is {close[0]}" if close else "check the name"
        error_type = InputError if self.setting == "loras" else UnknownModelError
        raise error_type(f"`{self.setting}` names {shown(name)}, but there is no file of that name; {way_out}")


def files_in(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """People link folders from other disks, so links are followed, but each folder only once."""
    seen = set()
    for root, subfolders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(root)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders.sort()
        files = (Path(root, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.suffix.lower() in suffixes and os.path.isfile(file))
