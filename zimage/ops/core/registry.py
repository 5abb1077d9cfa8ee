"""Every op, by its name. Declaring an op adds it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zimage.ops.core.op import Op

OPS: dict[str, "Op[..., Any]"] = {}
