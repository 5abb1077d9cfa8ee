"""`generate --from PICTURE`. A picture is data: a file that it names is looked for only in the models folder."""

from pathlib import Path

from zimage.cli.from_picture.flags import Flags
from zimage.cli.from_picture.recipes import from_recipes
from zimage.cli.from_picture.records import from_record, notice_other_weights
from zimage.errors import InputError
from zimage.pictures.metadata import Record, read_metadata
from zimage.pictures.other_tools.reading import TOOLS, is_graph_file, recipes_in_graph_file, recipes_of
from zimage.request.model import ModelSpec
from zimage.request.request import Request

__all__ = ["Flags", "from_picture", "notice_other_weights"]


def from_picture(path: Path, flags: Flags) -> tuple[Request, ModelSpec, Record]:
    """Returns the picture's request and model, with the flags in the place of what was recorded, and any record."""
    if is_graph_file(path):
        return *from_recipes(path, recipes_in_graph_file(path), flags), {}
    metadata = read_metadata(path)
    if metadata.record is not None:
        return from_record(path, metadata.record, flags)
    recipes = recipes_of(metadata, path)
    if not recipes:
        raise InputError(
            f"{path} has no settings of zimage, {TOOLS}; editors and websites often remove them, so give the original"
        )
    return *from_recipes(path, recipes, flags), {}
