"""The most that one job may ask of a GPU that others share."""

import math
from typing import NamedTuple

from zimage.errors import InputError
from zimage.request.resolved import Resolved


class Limits(NamedTuple):
    steps: int
    side: int
    pixels: int
    tile_steps: int
    """The steps times the tiles. These four hold for each pass."""
    output_pixels: int
    """The most that all of a job's pictures may have together."""

    def check(self, request: Resolved, count: int) -> None:
        """It reads the passes, so no combination of settings slips past."""
        for each in request.passes:
            size = "{}x{}".format(*each.size)
            if each.steps > self.steps:
                raise InputError(f"{each.steps} steps are past the limit of {self.steps}; ask for fewer")
            if each.steps * each.tile_count > self.tile_steps:
                work = f"{each.steps} steps of {each.tile_count:,} tiles"
                raise InputError(f"{work} are past the limit of {self.tile_steps:,}; ask for a larger `hires_tile`")
            if math.prod(each.size) > self.pixels:
                raise InputError(f"{size} is past the limit of {self.pixels:,} pixels; ask for a smaller picture")
            if max(each.size) > self.side:
                raise InputError(f"{size} is past the limit of {self.side} a side; ask for a smaller picture")
        if count * math.prod(request.output_size) > self.output_pixels:
            raise InputError(f"the pictures would pass {self.output_pixels:,} pixels in all; ask for fewer")
