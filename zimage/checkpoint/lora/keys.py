"""What a LoRA's keys mean: each trainer's spelling, matched whole against the transformer's own modules."""

import re
from typing import NamedTuple

from zimage.checkpoint import names
from zimage.checkpoint.part import Part

PREFIX = (
    r"(?:base_model\.model\.)?"
    r"(?:model\.diffusion_model\.|diffusion_model\.|transformer\.|lora_unet__?|lora_transformer_|lycoris_)?"
)
# For each role that a tensor can have, a pattern for the end of its key.
ROLES = {
    "down": r"(?:lora_A|lora_down|lora\.down)(?:\.\w+)?\.weight",
    "up": r"(?:lora_B|lora_up|lora\.up)(?:\.\w+)?\.weight",
    **{role: role for role in ("alpha", "diff", "diff_b")},
    **{f"w{side}{end}": rf"lokr_w{side}{end}(?:\.default)?" for side in "12" for end in ("", "_a", "_b")},
    **{f"hada{side}{end}": rf"hada_w{side}{end}(?:\.default)?" for side in "12" for end in ("_a", "_b")},
    "magnitude": r"(?:dora_scale|magnitude|lora_magnitude_vector(?:\.\w+){0,2})",
}
ANY_ROLE = "|".join(f"(?P<{role}>{ending})" for role, ending in ROLES.items())
KEY = re.compile(rf"{PREFIX}(?P<module>.+?)\.(?:{ANY_ROLE})")


class TargetRows(NamedTuple):
    """Some rows of one of the network's joined tensors."""

    tensor: str
    first_row: int
    rows: int
    width: int


def targets(part: Part) -> dict[str, TargetRows]:
    """Returns the rows of each stored tensor, by its name in the hub's or ComfyUI's files with underscores for dots."""
    found = {}
    shapes = part.shapes
    for hub in (False, True):
        for own, stored in names.dit_names(part.config, hub).items():
            shape = shapes[own]
            rows = shape[0] // len(stored)
            width = shape[1] if len(shape) > 1 else 1
            for index, name in enumerate(stored):
                found[name.replace(".", "_")] = TargetRows(own, index * rows, rows, width)
    return found


def parse(key: str) -> tuple[str, str] | None:
    """Returns the module, with underscores for dots, and the tensor's role."""
    match = KEY.fullmatch(key) if len(key) < 500 else None
    return (match["module"].replace(".", "_"), str(match.lastgroup)) if match else None
