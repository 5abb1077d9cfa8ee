"""Every setting of a picture, declared once. Flags, columns, API fields, arguments and metadata follow from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Never, TypeVar

from zimage.errors import InputError
from zimage.request.inputs import ImageKind, InputImage, InputLora, LorasKind
from zimage.request.kinds import MAX_STEPS, SIZE_MULTIPLE, Choice, Integer, Number, Sigmas, Size, Switch, Text
from zimage.request.seeds import NO_SEED, SEED
from zimage.request.settings import Declared, setting

Unset = TypeVar("Unset")
# diffusers repaints a masked part wholly by default.
MASKED_STRENGTH = 1.0
MIN_CACHED_STEPS = 12


def in_whole_steps(strength: float, steps: int) -> float:
    """Returns the strength at which diffusers really starts, since it rounds up to a whole step."""
    return (steps - int(steps - steps * strength)) / steps


@dataclass(frozen=True, kw_only=True)
class PictureSettings(Declared, Generic[Unset]):
    prompt: str | Unset = setting(Text(), "What to draw.", default="", short_flag="-p")
    width: int | Unset = setting(Size(), "A multiple of 16, up to 8192. [default: 1024]", short_flag="-W")
    height: int | Unset = setting(Size(), "A multiple of 16, up to 8192. [default: 1024]", short_flag="-H")
    steps: int | Unset = setting(
        Integer(1, MAX_STEPS, "Turbo is made for 8"),
        "Sampling steps. [default: 8; the base model: 50]",
        argument="num_inference_steps",
    )
    seed: int | Unset = setting(
        SEED, "From 0 to 2^63. [default: a random one, which is printed]", default=NO_SEED, off=True
    )
    guidance: float | Unset = setting(
        Number(0, 1000),
        "Classifier-free guidance; 1 is off. [default: 1; the base model: 5]",
        flag="cfg_scale",
        flag_offset=1,
        argument="guidance_scale",
    )
    negative_prompt: str | Unset = setting(Text(), "What guidance avoids.", default="", short_flag="-n")
    cfg_truncation: float | Unset = setting(
        Number(0, 1000), "No guidance after this time, from 0 to 1.", default=math.inf, off=True
    )
    cfg_normalization: float | Unset = setting(
        Number(0, 1000), "The most that guidance may lengthen a step, as a ratio.", default=math.inf, off=True
    )
    shift: float | Unset = setting(
        Number(0.01, 1000),
        "More spends more steps at high noise. [default: 3; the base model: 6]",
        flag="flow_shift",
        argument="flow_shift",
        label="Shift",
    )
    sigmas: tuple[float, ...] | Unset = setting(Sigmas(), "Noise levels, before the shift.", default=(), off=True)
    sampler: str | Unset = setting(
        Choice({"euler": "Euler", "res_multistep": "Res Multistep"}),
        "[default: euler]",
        default="euler",
        off=True,
        label="Sampler",
    )
    progressive: bool | Unset = setting(
        Switch(),
        "Draw the early steps at half size: faster, but another picture.",
        default=False,
        off=True,
        label="Progressive",
    )
    cache: bool | Unset = setting(
        Switch(),
        "Skip over half the forwards of a long schedule: faster, but less exact.",
        default=False,
        off=True,
        label="Step cache",
    )
    strength: float | Unset = setting(
        Number(0, 1),
        "How much of the photo changes. [default: 0.6; with a mask, 1]",
        default=0.6,
        needs="init_image",
        label="Denoising strength",
    )
    mask_fit: str | Unset = setting(
        Choice.of(("cover", "nearest")),
        "nearest samples the mask as diffusers does, and can miss thin strokes. [default: cover]",
        default="cover",
        off=True,
        needs="mask",
    )
    control_strength: float | Unset = setting(
        Number(0, 10),
        "How closely the control image is followed. [default: 0.75]",
        default=0.75,
        needs="control_image",
        argument="controlnet_conditioning_scale",
    )
    hires: float | Unset = setting(
        Number(1, 8, metavar="SCALE"), "Enlarge the picture, and refine it.", default=0, off=True, label="Hires upscale"
    )
    hires_strength: float | Unset = setting(
        Number(0, 1), "How much the refining changes. [default: 0.35]", default=0.35, needs="hires"
    )
    loras: tuple[InputLora, ...] | Unset = setting(
        LorasKind(),
        "A LoRA. It may be given several times.",
        default=(),
        flag="lora",
        field="loras",
        argument="load_lora_weights",
    )
    init_image: InputImage | None = setting(
        ImageKind(), "A photo to start from.", short_flag="-i", field="image", argument="image"
    )
    mask: InputImage | None = setting(
        ImageKind(),
        "What to repaint: white on black, an erased hole, or strokes on a clear layer.",
        needs="init_image",
        argument="mask_image",
    )
    control_image: InputImage | None = setting(ImageKind(), "Edges, depth or a pose to follow.")

    @property
    def images(self) -> dict[str, InputImage]:
        return {name: value for name, value in self.given().items() if isinstance(value, InputImage)}


@dataclass(frozen=True, kw_only=True)
class Request(PictureSettings[None]):
    """All that is asked of one picture. What is None is filled in for the model at hand."""

    def overridden(self, settings: Mapping[str, Any]) -> "Request":
        """Returns the request with these settings, and without any that they contradict."""
        dropped: dict[str, Any] = {}
        if "steps" in settings:
            dropped["sigmas"] = None
        if settings.get("guidance") == 0:
            dropped["negative_prompt"] = None
        return replace(self, **{**dropped, **settings})

    def check_combination(self) -> None:
        """Refuses a setting that would have no effect."""
        for name in self.given():
            needed = self.settings()[name].needs
            if needed and getattr(self, needed) is None:
                raise InputError(f"`{name}` is used only with `{needed}`; give that too, or leave it out")
        if self.negative_prompt and self.guidance == 0:
            raise InputError("a negative prompt is used only with `guidance>0`; set that, or leave the prompt out")
        if self.hires and self.mask:
            raise InputError("a masked edit keeps the photo's size, so it cannot take `hires`; leave one of them out")
        if self.progressive and self.images:
            raise InputError(f"`progressive` starts from noise alone, so it cannot take `{next(iter(self.images))}`")


@dataclass(frozen=True, kw_only=True)
class Resolved(PictureSettings[Never]):
    """A request for one model, in which every setting has its value, and the pictures and LoRAs have been read."""

    def __post_init__(self) -> None:
        """Its values were checked in the request. Those that stand for "off" lie outside the ranges."""

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def prompts(self) -> list[str]:
        """The prompts that are encoded."""
        return [self.prompt, self.negative_prompt] if self.guidance else [self.prompt]

    @property
    def steps_that_run(self) -> int:
        """From a photo, the first steps are skipped, and the next may be a short one."""
        return math.ceil(round(self.steps * self.strength, 9)) if self.init_image else self.steps

    @property
    def final_size(self) -> tuple[int, int]:
        """The size that the model draws last."""
        width, height = (round(side * (self.hires or 1) / SIZE_MULTIPLE) * SIZE_MULTIPLE for side in self.size)
        return width, height

    @property
    def output_size(self) -> tuple[int, int]:
        """A masked edit goes back into its photo."""
        return self.init_image.image.size if self.init_image and self.mask else self.final_size

    def hires_pass(self, first: InputImage) -> "Resolved":
        """Returns the request for the hires pass, which starts from the first picture."""
        width, height = self.final_size
        changes: dict[str, Any] = {
            "init_image": first,
            "strength": self.hires_strength,
            "hires": 0,
            "progressive": False,
        }
        return replace(self, width=width, height=height, **changes)

    def in_effect(self) -> dict[str, Any]:
        """Returns the words and numbers that play a part in the picture."""
        return {
            name: getattr(self, name)
            for name, each in self.settings().items()
            if each.kind.is_plain
            and not (each.off and getattr(self, name) == each.default)
            and (not each.needs or getattr(self, each.needs))
        }
