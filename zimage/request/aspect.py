"""A picture's shape, such as 16:9, as a width and a height."""

import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction

from zimage.errors import InputError
from zimage.request.kinds import SIZE_MULTIPLE, shown
from zimage.request.request import Request

RATIO = re.compile(r"(\d{1,5}(?:\.\d{1,4})?) ?[:x/] ?(\d{1,5}(?:\.\d{1,4})?)")
MAX_RATIO = 32
# To have the exact shape in sides that the model draws whole, a picture may shrink to this share of its pixels.
LEAST_SHARE = 0.8


@dataclass(frozen=True)
class Aspect:
    ratio: Fraction
    """The width divided by the height."""
    is_default: bool = False
    """No flag asked for it, so it gives way to a photo's own shape."""

    @staticmethod
    def parse(name: str, typed: str, is_default: bool = False) -> "Aspect":
        match = RATIO.fullmatch(typed.strip())
        sides = list(map(Fraction, match.groups())) if match else [Fraction(0)]
        if not 0 < max(sides) <= MAX_RATIO * min(sides):
            raise InputError(f"{name} {shown(typed)} is not a shape from 1:{MAX_RATIO} to {MAX_RATIO}:1; try 16:9")
        return Aspect(sides[0] / sides[1], is_default)

    def applies_to(self, request: Request) -> bool:
        keeps_photos_shape = self.is_default and (request.init_image or request.control_image)
        return not (keeps_photos_shape or (request.width and request.height))

    def applied(self, request: Request, default_side: int) -> Request:
        """Fills in the sides that the request lacks. With neither, the picture has about the model's usual pixels."""
        if not self.applies_to(request):
            return request
        width, height = request.width, request.height
        if width:
            height = round(width / self.ratio)
        elif height:
            width = round(height * self.ratio)
        else:
            width, height = self._size(default_side**2)
        return replace(request, width=width, height=height)

    def _size(self, pixels: int) -> tuple[int, int]:
        across, down = (SIZE_MULTIPLE * side for side in self.ratio.as_integer_ratio())
        times = math.isqrt(pixels // (across * down))
        if across * down * times**2 >= LEAST_SHARE * pixels:
            return across * times, down * times
        stretch = max(self.ratio, 1 / self.ratio)
        short = SIZE_MULTIPLE * max(1, round(math.sqrt(pixels / stretch) / SIZE_MULTIPLE))
        long = round(short * stretch)
        return (long, short) if self.ratio > 1 else (short, long)

    def __str__(self) -> str:
        return f"{self.ratio.numerator}:{self.ratio.denominator}"
