"""Files by bare name, in a folder such as ComfyUI's `models`. A name is looked up in a listing, and is never a path."""

import difflib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from zimage.errors import InputError
from zimage.request.kinds import shown

SUFFIXES = (".safetensors", ".sft", ".gguf")
# Where ComfyUI keeps each setting's files.
SUBFOLDERS = {
    "diffusion_model": ("diffusion_models", "unet", "checkpoints"),
    "llm": ("text_encoders", "clip", "checkpoints"),
    "vae": ("vae", "checkpoints"),
    "control_net": ("model_patches", "controlnet"),
    "loras": ("loras",),
}


@dataclass(frozen=True)
class NamedFiles:
    setting: str
    folders: tuple[Path, ...] = ()

    @staticmethod
    def within(models: Path | None, setting: str) -> "NamedFiles":
        return NamedFiles(setting, tuple(models / name for name in SUBFOLDERS[setting]) if models else ())

    def listing(self) -> dict[str, Path]:
        """Returns each file by its path within its folder, without the ending unless another has the same name."""
        found: dict[str, Path] = {}
        for folder in self.folders:
            for file in _files(folder):
                name = PurePosixPath(file.relative_to(folder).as_posix())
                if str(name).isprintable():  # One that is not UTF-8 could not be typed or sent.
                    found.setdefault(str(name if str(name.with_suffix("")) in found else name.with_suffix("")), file)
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
        if len(exact or matches) > 1:
            names = " and ".join(name for name, file in listing.items() if file in matches[:2])
            raise InputError(f"`{self.setting}` names {shown(name)}, which could be {names}; say which")
        return next(iter(exact or matches), None)

    def find(self, name: str) -> Path:
        if file := self.search(name):
            return file
        close = difflib.get_close_matches(name[:200], self.listing(), 1)
        way_out = f"the nearest is {close[0]}" if close else "check the name"
        raise InputError(f"`{self.setting}` names {shown(name)}, but there is no file of that name; {way_out}")


def _files(folder: Path) -> Iterator[Path]:
    """People link folders from other disks, so links are followed, but each folder only once."""
    seen = set()
    for root, subfolders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(root)
        subfolders[:] = [] if real in seen else sorted(subfolders)
        if real not in seen:
            files = (Path(root, name) for name in sorted(names) if not name.startswith("."))
            yield from (file for file in files if file.suffix.lower() in SUFFIXES and os.path.isfile(file))
        seen.add(real)
