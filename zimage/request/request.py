"""One validated description of a picture. It needs no torch, so a front end can refuse bad settings at once."""

import itertools
import math
import numbers
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zimage.errors import InputError

DEFAULT_MODEL = "Tongyi-MAI/Z-Image-Turbo"
BASE_MODEL = "Tongyi-MAI/Z-Image"
DEFAULT_SIZE = 1024
DEFAULT_STEPS = 8
SIZE_MULTIPLE = 16
LARGEST_SIZE = 8192  # Where the published model's positions end.
QUANT_MODES = ("int8", "fp8", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
MOST_STEPS = 1000
MOST_PICTURES = 100_000
BENCH_STEPS, BENCH_WARM_UP_STEPS = 40, 5
LARGEST_SEED = 2**63
MOST_PROMPT_CHARACTERS = 100_000  # Far past the model's tokens; it only keeps the refusal quick.
# As in diffusers.
STRENGTH, MASKED_STRENGTH, CONTROL_STRENGTH = 0.6, 1.0, 0.75
HIRES_STRENGTH = 0.35


class Recipe(NamedTuple):
    steps: int
    guidance: float
    shift: float


VARIANTS = {"turbo": Recipe(DEFAULT_STEPS, 0.0, 3.0), "base": Recipe(50, 4.0, 6.0)}
# Each number's name in messages, and its range.
RANGES = {
    "guidance": ("guidance_scale", 0, 1000),
    "cfg_truncation": ("cfg_truncation", 0, 1000),
    "cfg_normalization": ("cfg_normalization", 0, 1000),
    "shift": ("flow_shift", 0.01, 1000),
    "strength": ("strength", 0, 1),
    "control_strength": ("the control strength", 0, 10),
    "hires": ("hires", 1, 8),
    "hires_strength": ("hires_strength", 0, 1),
}


@dataclass(frozen=True)
class Request:
    """What is None is filled in for the model at hand, or plays no part."""

    prompt: str
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    seed: int | None = 0
    """None where the noise comes from a caller's generator."""
    guidance: float | None = None
    negative_prompt: str = ""
    cfg_truncation: float | None = None
    cfg_normalization: float | None = None
    shift: float | None = None
    sigmas: tuple[float, ...] | None = None
    strength: float | None = None
    control_strength: float | None = None
    hires: float | None = None
    hires_strength: float | None = None

    def __post_init__(self) -> None:
        check_prompt(self.prompt)
        check_prompt(self.negative_prompt)
        wrong = [_size_fault(name, size) for name, size in (("width", self.width), ("height", self.height))]
        if any(wrong):
            raise InputError(", and ".join(filter(None, wrong)))
        if self.steps is not None:
            check_range("steps", self.steps, 1, MOST_STEPS, f"Turbo is made for {DEFAULT_STEPS}")
        if self.seed is not None:
            check_range("seed", self.seed, 0, LARGEST_SEED, "leave it out for a random one")
        for field, (name, least, most) in RANGES.items():
            if (value := getattr(self, field)) is not None:
                object.__setattr__(self, field, check_number(name, value, least, most))
        for field in ("width", "height", "steps", "seed"):  # NumPy's integers are not JSON's.
            if (value := getattr(self, field)) is not None:
                object.__setattr__(self, field, int(value))
        if self.sigmas is not None:
            object.__setattr__(self, "sigmas", _checked_sigmas(self.sigmas))
        if self.negative_prompt and self.guidance == 0:
            raise InputError(
                "a negative prompt is used only with a guidance_scale above 0 (--cfg-scale above 1); set one, or leave "
                "the prompt out"
            )
        if self.hires_strength is not None and self.hires is None:
            raise InputError("hires_strength is used only with hires; set that, or leave it out")

    def overridden(self, settings: dict[str, Any]) -> "Request":
        """A setting also takes away what would contradict it."""
        dropped: dict[str, Any] = {"sigmas": None} if "steps" in settings else {}
        dropped |= {"negative_prompt": ""} if settings.get("guidance") == 0 else {}
        return replace(self, **dropped | settings)

    @property
    def steps_that_run(self) -> int:
        """From a photo, the first ones are skipped."""
        steps = self.steps or 0
        return steps - int(steps - steps * (1 if self.strength is None else self.strength))


def bench_request(width: int | None, height: int | None, steps: int = BENCH_STEPS) -> Request:
    """stable-diffusion.cpp's benchmark picture."""
    return Request("a lovely cat", width, height, steps, seed=42, guidance=0)


def guidance_of(cfg_scale: float | None) -> float | None:
    if cfg_scale is None:
        return None
    return round(check_number("the CFG scale", cfg_scale, 1, 1000, "1 is off, which Turbo is made for") - 1, 12)


def _whole(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} {value!r} is not an integer; convert it with int()") from None


def check_range(name: str, value: int, least: int, most: int, way_out: str) -> None:
    if not least <= _whole(name, value) <= most:
        raise InputError(f"{name} {value} is not from {least} to {most}; {way_out}")


def check_number(name: str, value: float, least: float, most: float, way_out: str = "") -> float:
    if not (isinstance(value, numbers.Real) and least <= value <= most):
        raise InputError(f"{name} {value!r} is not a number from {least} to {most}; {way_out or 'try leaving it out'}")
    return float(value)


def _checked_sigmas(given: tuple[float, ...]) -> tuple[float, ...]:
    sigmas = [check_number("the sigma", sigma, 0, 1, "start at 1") for sigma in itertools.islice(given, MOST_STEPS + 2)]
    sigmas = sigmas[:-1] if sigmas[-1:] == [0] else sigmas
    if not 0 < len(sigmas) <= MOST_STEPS or any(a <= b for a, b in itertools.pairwise([*sigmas, 0])):
        raise InputError(f"sigmas must be 1 to {MOST_STEPS} numbers that fall towards 0, such as 1, 0.75, 0.5, 0.25")
    return tuple(sigmas)


def check_memory_options(quant: str | None, max_vram: float | None) -> None:
    if quant not in (None, *QUANT_MODES):
        raise InputError(f"quant {quant!r} is not known; try one of {', '.join(QUANT_MODES)}")
    if max_vram is not None and not (isinstance(max_vram, int | float) and 0 < max_vram < math.inf):
        raise InputError(f"max_vram {max_vram!r} is not a number of GiB above 0; leave it out to use what is free")


def check_variant(variant: str | None) -> None:
    if variant not in (None, *VARIANTS):
        raise InputError(f"variant {variant!r} is not known; try turbo or base")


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
