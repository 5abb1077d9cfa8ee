"""Which seed each picture gets."""

import random
from typing import Any

from zimage.errors import InputError
from zimage.request.kinds import Integer

MAX_SEED = 2**63
MAX_PICTURES = 100_000
# The noise came from a caller's generator, which no seed repeats.
NO_SEED = -1


class Seed(Integer):
    def parse(self, name: str, typed: Any) -> int | None:  # type: ignore[override]
        """Other tools ask for a random seed with -1."""
        return None if str(typed).strip() == "-1" else super().parse(name, typed)


SEED = Seed(0, MAX_SEED, "leave it out for a random one")


def random_seed() -> int:
    return random.getrandbits(32)


def consecutive_seeds(first: int | None, count: int) -> range:
    """Returns the seeds of `count` pictures, from a random one if there is no first."""
    first = random_seed() if first is None else first
    if first + count - 1 > MAX_SEED:
        raise InputError(f"the last seed would be {first + count - 1}, which is past 2^63; start from a smaller `seed`")
    return range(first, first + count)
