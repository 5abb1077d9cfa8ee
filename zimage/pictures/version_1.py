"""Records of format version 1, which pictures and the names in batch folders still hold."""

from pathlib import Path
from typing import Any

from zimage.request.request import in_whole_steps
from zimage.request.resolved import Resolved


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record that draws the same today. Strengths were rounded up, masks sampled, and nothing tiled."""
    steps = record["steps"]
    changes: dict[str, Any] = {
        name: in_whole_steps(record[name], steps) for name in ("strength", "hires_strength") if name in record
    }
    changes |= {"mask_fit": "nearest"} if "mask" in record else {}
    return record | changes | ({"hires_tile": 0} if "hires" in record else {})


def as_version_1(record: dict[str, Any], request: Resolved) -> dict[str, Any]:
    """Returns what version 1 recorded of the same request. It named the photos, and knew the model only by name."""
    old = {key: value for key, value in record.items() if key not in ("weights", "control_weights", "hires_tile")}
    images = {name: old[name] | {"name": Path(image.name).name} for name, image in request.images.items()}
    return old | images | {"version": 1}
