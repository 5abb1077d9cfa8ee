"""Records of format version 1, which earlier pictures still hold."""

from typing import Any

from zimage.request.request import in_whole_steps


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record that draws the same today. Version 1 rounded strengths up, sampled masks, and used no tiles."""
    steps = record["steps"]
    changes: dict[str, Any] = {
        name: in_whole_steps(record[name], steps) for name in ("strength", "hires_strength") if name in record
    }
    changes |= {"mask_fit": "nearest"} if "mask" in record else {}
    return record | changes | ({"hires_tile": 0} if "hires" in record else {})
