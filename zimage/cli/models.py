"""`zimage models`"""

from zimage.cli import options
from zimage.cli.defaults import config_file, models_folder
from zimage.errors import InputError
from zimage.notices import printable
from zimage.request.dialects import SETTINGS
from zimage.request.folders import SUBFOLDERS, NamedFiles
from zimage.request.model import ModelSpec


@options.with_flags("spec", ModelSpec, only=["models_dir"])
def models(*, spec: ModelSpec) -> None:
    folder = models_folder(spec)
    if not folder:
        raise InputError(f"name ComfyUI's models folder with --models-dir, or as models_dir in {config_file()}")
    for setting in SUBFOLDERS:
        listing = NamedFiles.within(folder, setting).listing()
        print(SETTINGS[setting].as_flag.name + ("" if listing else ": none"))
        for name, file in listing.items():
            print(printable(f"{file.stat().st_size / 2**30:7.2f} GiB  {name}"))
