"""A request for one model: every setting has its value, and the work is spelled out as a list of passes."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Never

from zimage.request.model import VARIANTS, Defaults
from zimage.request.request import NO_CONTROL, PictureSettings

Size = tuple[int, int]


class Guidance(NamedTuple):
    scale: float
    negative_prompt: str
    until: float
    """The model time after which steps are not guided."""
    max_growth: float
    """The most that guidance may lengthen a step, as a ratio."""


class AttentionGuidance(NamedTuple):
    scale: float
    negative_prompt: str


class Variation(NamedTuple):
    amount: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One run of the sampler. What plays no part keeps its default, so passes that draw the same are equal."""

    size: Size
    """The width and height that the model draws, in multiples of 16."""
    crop: Size
    """The picture is this much of the middle."""
    from_picture: bool
    """Whether it starts from the photo or from the pass before it. Otherwise it starts from noise alone."""
    stretches: bool = False
    """Whether a picture of another shape is stretched to the size. Otherwise it is cropped."""
    from_mean: bool = False
    """Whether it takes the VAE's mean of that picture, as ComfyUI does. Otherwise it samples the posterior."""
    seed: int | None = None
    """Its own seed. With none, it goes on with the picture's random numbers."""
    sigmas: tuple[float, ...] = (0.0,)
    """The noise level before each step, and then 0."""
    noise_scale: float = 1
    """A start from noise alone is multiplied by this."""
    sampler: str = "euler"
    guidance: Guidance | None = None
    nag: AttentionGuidance | None = None
    variation: Variation | None = None
    variety: float = 0
    small_steps: int = 0
    """So many of the first steps are taken at half size."""
    tile: int = 0
    """The side of the tiles that the model sees, in pixels. With 0 it sees the whole picture."""
    tile_count: int = 1
    cached: bool = False
    control_strength: float = 0
    control_inpaints: bool = False
    """Whether the ControlNet keeps the photo outside the mask. Otherwise the photo is put back after each step."""
    mask_fit: str = "cover"
    mask_blur: int = 0
    fills_mask: bool = False
    """Whether the photo's masked part is first covered with the colours around it."""

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1


@dataclass(frozen=True, kw_only=True)
class Resolved(PictureSettings[Never]):
    """Its pictures and LoRAs have been read. The settings are what gets recorded, and the passes are what is drawn."""

    passes: tuple[Pass, ...] = ()
    box: tuple[int, int, int, int] | None = None
    """The part of the photo that the passes work on, if it is not the whole."""
    notices: tuple[str, ...] = ()
    """A sentence for each setting that was given, but has no effect."""
    model_defaults: Defaults = VARIANTS["turbo"]

    def __post_init__(self) -> None:
        """Its values were checked in the request. Those that stand for "off" lie outside the ranges."""

    @property
    def prompts(self) -> dict[str, str]:
        """The texts that are encoded, by their settings' names."""
        if any(each.guidance or each.nag for each in self.passes):
            return {"prompt": self.prompt, "negative_prompt": self.negative_prompt}
        return {"prompt": self.prompt}

    @property
    def uses_control_net(self) -> bool:
        return self.control_strength != NO_CONTROL

    @property
    def total_steps(self) -> int:
        return sum(each.steps for each in self.passes)

    @property
    def output_size(self) -> Size:
        """The size of the finished picture. A masked edit goes back into its photo, with any new margins."""
        if not (self.init_image and self.repaints):
            return self.passes[-1].crop
        width, height = self.init_image.image.size
        left, top, right, bottom = self.outpaint or (0, 0, 0, 0)
        return left + width + right, top + height + bottom

    def recorded_settings(self) -> dict[str, Any]:
        """Returns the words and numbers that draw this picture again. Those that are off are left out."""
        recorded = {}
        for name, setting in self.settings().items():
            value = getattr(self, name)
            # Euler goes without saying, but not for a model that has a sampler of its own.
            is_off = setting.off and value == setting.default == getattr(self.model_defaults, name, value)
            applies = not setting.needs or any(getattr(self, other) for other in setting.needs_one_of)
            if setting.kind.is_plain and applies and not is_off:
                recorded[name] = value
        return recorded
