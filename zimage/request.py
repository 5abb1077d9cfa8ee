"""One validated description of a picture. It needs no torch, so a front end can refuse bad settings at once."""

import math
import operator
from dataclasses import dataclass

from zimage.errors import InputError

DEFAULT_MODEL = "Tongyi-MAI/Z-Image-Turbo"
DEFAULT_SIZE = 1024
DEFAULT_STEPS = 8
SIZE_MULTIPLE = 16
LARGEST_SIZE = 8192  # Where the published model's positions end.
QUANT_MODES = ("int8", "fp8", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
MOST_STEPS = 1000
BENCH_STEPS, BENCH_WARM_UP_STEPS = 40, 5
LARGEST_SEED = 2**63
MOST_PROMPT_CHARACTERS = 100_000  # Far past the model's tokens; it only keeps the refusal quick.


@dataclass(frozen=True)
class Request:
    prompt: str
    width: int | None = None
    """None is the model's default, as for `height`."""
    height: int | None = None
    steps: int = DEFAULT_STEPS
    seed: int = 0
    guidance: float = 0.0
    negative_prompt: str = ""

    def __post_init__(self) -> None:
        check_prompt(self.prompt)
        check_prompt(self.negative_prompt)
        wrong = [_size_fault(name, size) for name, size in (("width", self.width), ("height", self.height))]
        if any(wrong):
            raise InputError(", and ".join(filter(None, wrong)))
        check_range("steps", self.steps, 1, MOST_STEPS, f"Turbo is made for {DEFAULT_STEPS}")
        check_range("seed", self.seed, 0, LARGEST_SEED, "leave it out for a random one")
        if not 0 <= self.guidance < math.inf:
            raise InputError(f"guidance_scale {self.guidance} is not a number from 0 up; Turbo is made for 0")
        if self.negative_prompt and not self.guidance:
            raise InputError(
                "a negative prompt is used only with a guidance_scale above 0; set one, or leave the prompt out"
            )


def bench_request(width: int | None, height: int | None, steps: int = BENCH_STEPS) -> Request:
    """stable-diffusion.cpp's benchmark picture."""
    return Request("a lovely cat", width, height, steps, seed=42)


def _whole(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} {value!r} is not an integer; convert it with int()") from None


def check_range(name: str, value: int, least: int, most: int, way_out: str) -> None:
    if not least <= _whole(name, value) <= most:
        raise InputError(f"{name} {value} is not from {least} to {most}; {way_out}")


def check_memory_options(quant: str | None, max_vram: float | None) -> None:
    if quant not in (None, *QUANT_MODES):
        raise InputError(f"quant {quant!r} is not known; try one of {', '.join(QUANT_MODES)}")
    if max_vram is not None and not (isinstance(max_vram, int | float) and 0 < max_vram < math.inf):
        raise InputError(f"max_vram {max_vram!r} is not a number of GiB above 0; leave it out to use what is free")


def check_prompt(prompt: str) -> None:
    if not isinstance(prompt, str):
        raise InputError(f"a prompt must be a string, not {type(prompt).__name__}")
    if len(prompt) > MOST_PROMPT_CHARACTERS:
        raise InputError(
            f"the prompt has {len(prompt):,} characters, and the limit is {MOST_PROMPT_CHARACTERS:,}; shorten it"
        )
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"character {error.start + 1} of the prompt is not valid text; give the prompt as UTF-8"
        ) from None


def _size_fault(name: str, size: int | None) -> str | None:
    if size is None:
        return None
    if _whole(name, size) < SIZE_MULTIPLE:
        return f"{name} {size} is below the least size; try {SIZE_MULTIPLE} or a multiple of it, such as {DEFAULT_SIZE}"
    if size > LARGEST_SIZE:
        return f"{name} {size} is past the limit of {LARGEST_SIZE}; try {LARGEST_SIZE} or less"
    if over := size % SIZE_MULTIPLE:
        return f"{name} {size} is not a multiple of {SIZE_MULTIPLE}; try {size - over} or {size - over + SIZE_MULTIPLE}"
    return None
