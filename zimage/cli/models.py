"""`zimage models`"""

from typing import Any

from zimage.cli import options
from zimage.cli.defaults import config_file, models_folder
from zimage.cli.terminal import print_json, print_lines
from zimage.errors import InputError
from zimage.request.dialects import SETTINGS
from zimage.request.folders import SUBFOLDERS, NamedFiles
from zimage.request.model import ModelSpec


@options.with_flags("spec", ModelSpec, only=["models_dir"])
def models(*, spec: ModelSpec, as_json: options.AsJson = False) -> None:
    folder = models_folder(spec)
    if not folder:
        raise InputError(f"name ComfyUI's models folder with --models-dir, or as models_dir in {config_file()}")
    found = {setting: _described(NamedFiles.within(folder, setting)) for setting in SUBFOLDERS}
    if as_json:
        return print_json(found)
    for setting, files in found.items():
        print_lines([SETTINGS[setting].as_flag.name + ("" if files else ": none")])
        print_lines(f"{file['bytes'] / 2**30:7.2f} GiB  {file['name']}" for file in files)


def _described(files: NamedFiles) -> list[dict[str, Any]]:
    return [{"name": name, "file": str(file), "bytes": file.stat().st_size} for name, file in files.listing().items()]
