"""Which names of columns are settings, which are mistakes for one, and which are the user's own."""

import difflib
import re
import unicodedata

from zimage.errors import InputError
from zimage.request.dialects import FIELDS
from zimage.request.kinds import shown
from zimage.request.model import ModelSpec
from zimage.request.request import Request

# These name files, which are found from the folder of the file of prompts.
FILE_COLUMNS = {"image": "init_image", "photo": "init_image", "init_image": "init_image", "mask": "mask"}
FILE_COLUMNS |= {"control_image": "control_image", "lora": "loras", "loras": "loras"}
COLUMNS = (*FIELDS, *FILE_COLUMNS, "filename")
ALIASES = {"file_name": "filename", "negative": "negative_prompt", "cfg": "cfg_scale"}
# A column whose name is at least this similar to a setting's counts as a misspelling.
NEAR_MISS = 0.8
# These are as similar, or are settings of the model, but a list of products has them for its own reasons.
ORDINARY_NAMES = re.compile(
    r"weights?|speed|samples?|variations|varieties|model|device|variant|attention"
    r"|(image|photo)(s|_?\d+|_id|_alt)|(width|height)_(mm|cm|m|in)"
)
# "XL" in one of these is a product's, but "1024x768" or "16:9" was most likely meant for the picture.
SIZE_NAMES = ("size", "image_size", "resolution", "aspect", "aspect_ratio")
PICTURE_SIZE = re.compile(r"\d{2,4} ?[xX×*] ?\d{2,4}|\d{1,2}:\d{1,2}")
MAX_NAME_CHARACTERS = 300


def plain(name: str) -> str:
    """Two names are the same whatever their capitals and spaces."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name.strip()[:MAX_NAME_CHARACTERS]).casefold())


def _other_names() -> dict[str, str]:
    """Returns what records and other tools call the settings, each with the name of our column."""
    names = {"sampler_name": "sampler", "sampling_steps": "steps", "num_steps": "steps"}
    for setting in Request.settings().values():
        long_flags = [flag.removeprefix("--") for flag in setting.other_flags if flag.startswith("--")]
        for name in filter(None, [setting.name, setting.argument, setting.label, *long_flags]):
            names[plain(name)] = setting.as_field.name
    return names


OTHER_NAMES = _other_names()


def column_named(name: str) -> str | None:
    """Returns the one of `COLUMNS` that has this name."""
    column = ALIASES.get(plain(name), plain(name))
    return column if column in COLUMNS else None


def setting_of(column: str) -> str:
    return FIELDS[column].setting.name if column in FIELDS else FILE_COLUMNS.get(column, column)


def nearest_column(name: str) -> str | None:
    name = plain(name)
    return OTHER_NAMES.get(name) or next(iter(difflib.get_close_matches(name[:100], COLUMNS, 1, NEAR_MISS)), None)


def resembles_a_setting(name: str) -> bool:
    return plain(name) in (*ModelSpec.settings(), *SIZE_NAMES) or bool(column_named(name) or nearest_column(name))


def check_own_name(name: str) -> None:
    """Refuses a column that is no setting, but was probably meant as one."""
    if ORDINARY_NAMES.fullmatch(plain(name)):
        return
    if near := nearest_column(name):
        if near == "cfg_scale":
            near = "cfg_scale, where 1 is off, and guidance_scale, where 0 is off"
        raise InputError(
            f"{shown(name)} is not a setting, but is very like {near}; "
            "correct it, rename it, or say what it sets with --column SETTING=NAME"
        )
    if plain(name) in ModelSpec.settings():
        raise InputError(f"{shown(name)} cannot change from row to row; give it as a flag, or rename the column")


def check_own_cell(name: str, cell: str) -> None:
    if PICTURE_SIZE.fullmatch(cell.strip()) and plain(name) in SIZE_NAMES:
        raise InputError(
            f"{shown(name)} is not a setting, so {cell.strip()} would not be the picture's size; "
            "give it in the columns width and height, or rename the column"
        )
