"""Records of format version 1, which earlier pictures still hold."""

from typing import Any

from zimage.request.request import in_whole_steps


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record that draws the same today."""
    record = dict(record)
    for name in record.keys() & {"strength", "hires_strength"}:
        record[name] = in_whole_steps(record[name], record["steps"])
    if "mask" in record:
        record |= {"mask_marks": "white", "mask_fit": "nearest"}
    if "hires" in record:
        record["hires_tile"] = 0
    return record
