"""Every setting of a picture, declared once. Flags, columns, API fields, arguments and metadata follow from it."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from zimage.errors import InputError
from zimage.request.inputs import LORA_TAG, ImageKind, InputImage, InputLora, LorasKind
from zimage.request.kinds import (
    MAX_SIZE,
    MAX_STEPS,
    Choice,
    Integer,
    Margins,
    Number,
    Sigmas,
    Size,
    Switch,
    Text,
    shown,
)
from zimage.request.seeds import NO_SEED, SEED, consecutive_seeds
from zimage.request.settings import Declared, setting

Unset = TypeVar("Unset")
# diffusers repaints a masked part wholly by default.
MASKED_STRENGTH = 1.0
MASK_BLUR = 16
CONTROL_STRENGTH = 0.75
# The control strength of a picture that asks nothing of a ControlNet.
NO_CONTROL = -1
NO_NAG = 1
# A newer value of each of these takes the place of an older value of the others.
REPLACES = {
    "steps": ["sigmas"],
    "scheduler": ["sigmas"],
    "sigmas": ["scheduler"],
    "strength": ["denoise"],
    "denoise": ["strength"],
}
SAMPLER = Choice(
    {
        "euler": "Euler",
        "res_multistep": "Res Multistep",
        "dpmpp_2m": "DPM++ 2M",
        "euler_ancestral": "Euler a",
        "dpmpp_2m_sde": "DPM++ 2M SDE",
        "heun": "Heun",
        "er_sde": "ER SDE",
        "ddim": "DDIM",
        "twinflow": "TwinFlow",
    },
    {"euler_a": "euler_ancestral", "dpm++2m": "dpmpp_2m", "dpm++2m_sde": "dpmpp_2m_sde"},
)
SCHEDULER = Choice(
    {
        "even": "Even",
        "simple": "Simple",
        "beta": "Beta",
        "sgm_uniform": "SGM Uniform",
        "normal": "Normal",
        "discrete": "Discrete",
        "ddim_uniform": "DDIM",
        "kl_optimal": "KL Optimal",
        "linear_quadratic": "Linear Quadratic",
        "diffusers_beta": "Diffusers Beta",
        "twinflow": "TwinFlow",
    }
)


def in_whole_steps(strength: float, steps: int) -> float:
    """Returns the strength at which diffusers really starts, since it rounds up to a whole step."""
    return (steps - int(steps - steps * strength)) / steps


@dataclass(frozen=True, kw_only=True)
class PictureSettings(Declared, Generic[Unset]):
    prompt: str | Unset = setting(Text(), "What to draw.", default="", other_flags=("-p",))
    width: int | Unset = setting(Size(), "From 16 to 8192. [default: 1024]", other_flags=("-W",))
    height: int | Unset = setting(Size(), "From 16 to 8192. [default: 1024]", other_flags=("-H",))
    steps: int | Unset = setting(
        Integer(1, MAX_STEPS, "Turbo is made for 8"),
        "Sampling steps. [default: 8; the base model: 50; TwinFlow: 4]",
        argument="num_inference_steps",
    )
    seed: int | Unset = setting(
        SEED,
        "From 0 to 2^63. [default: a random one, which is printed]",
        default=NO_SEED,
        off=True,
        other_flags=("-s",),
    )
    guidance: float | Unset = setting(
        Number(0, 1000),
        "Classifier-free guidance; 1 is off. [default: 1; the base model: 5]",
        flag="cfg_scale",
        flag_offset=1,
        argument="guidance_scale",
        group="Guidance",
    )
    negative_prompt: str | Unset = setting(
        Text(), "What guidance avoids.", default="", other_flags=("-n",), group="Guidance"
    )
    nag: float | Unset = setting(
        Number(1, 20, "1 is off", "SCALE"),
        "Avoid the negative prompt within attention, which suits Turbo and is faster than CFG; try 2.",
        default=NO_NAG,
        off=True,
        label="NAG scale",
        group="Guidance",
    )
    cfg_truncation: float | Unset = setting(
        Number(0, 1000), "No guidance after this time, from 0 to 1.", default=math.inf, off=True, group="Guidance"
    )
    cfg_normalization: float | Unset = setting(
        Number(0, 1000),
        "The most that guidance may lengthen a step, as a ratio.",
        default=math.inf,
        off=True,
        group="Guidance",
    )
    shift: float | Unset = setting(
        Number(0.01, 1000),
        "More spends more steps at high noise. [default: 3; the base model: 6; TwinFlow: 1]",
        flag="flow_shift",
        argument="flow_shift",
        label="Shift",
        group="Sampling",
    )
    sigmas: tuple[float, ...] | Unset = setting(
        Sigmas(), "Noise levels, before the shift.", default=(), off=True, group="Sampling"
    )
    sampler: str | Unset = setting(
        SAMPLER,
        "[default: euler; TwinFlow: its own]",
        default="euler",
        off=True,
        other_flags=("--sampling-method",),
        label="Sampler",
        group="Sampling",
    )
    scheduler: str | Unset = setting(
        SCHEDULER,
        "How the steps are spaced. [default: even; TwinFlow: its own]",
        default="even",
        off=True,
        label="Schedule type",
        group="Sampling",
    )
    progressive: bool | Unset = setting(
        Switch(),
        "Draw the early steps at half size: faster, but another picture.",
        default=False,
        off=True,
        label="Progressive",
        group="Sampling",
    )
    cache: bool | Unset = setting(
        Switch(),
        "Skip over half the forwards of a long schedule: faster, but less exact.",
        default=False,
        off=True,
        label="Step cache",
        group="Sampling",
    )
    variation: float | Unset = setting(
        Number(0, 1, metavar="AMOUNT"),
        "Draw a neighbour of the seed's picture; try 0.15.",
        default=0,
        off=True,
        label="Variation seed strength",
        group="Exploring",
    )
    variation_seed: int | Unset = setting(
        SEED,
        "Which neighbour. A count of pictures takes the next ones. [default: 0]",
        default=0,
        needs="variation",
        label="Variation seed",
        group="Exploring",
    )
    variety: float | Unset = setting(
        Number(0, 10, metavar="AMOUNT"),
        "Make seeds differ more, by noise in the prompt; try 0.1.",
        default=0,
        off=True,
        label="Variety",
        group="Exploring",
    )
    strength: float | Unset = setting(
        Number(0, 1),
        "How much of the photo changes. [default: 0.6; to repaint, 1; with hires, 0]",
        default=0.6,
        needs="init_image",
        label="Denoising strength",
        group="Photos",
    )
    denoise: float | Unset = setting(
        Number(0.001, 1),
        "ComfyUI's denoise, in the place of the strength: every step runs, as the end of a longer schedule.",
        default=0,
        off=True,
        label="Denoise",
        group="Photos",
    )
    image_fit: str | Unset = setting(
        Choice.of(("crop", "stretch")),
        "How a photo is given a width and height of another shape. [default: crop]",
        default="crop",
        off=True,
        needs="init_image",
        group="Photos",
    )
    mask_marks: str | Unset = setting(
        Choice.of(("white", "clear", "opaque")),
        "Which part of the mask is repainted. Strokes in colour on a clear layer need opaque.",
        default="",
        off=True,
        needs="mask",
        group="Photos",
    )
    mask_blur: int | Unset = setting(
        Integer(0, 256, "0 keeps every unmarked pixel"),
        "The repainting fades out over so many pixels beyond the mask. [default: 16; around a cut-out, 0]",
        default=MASK_BLUR,
        off=True,
        needs="mask",
        or_needs="outpaint",
        group="Photos",
    )
    mask_fill: str | Unset = setting(
        Choice.of(("original", "surroundings")),
        "What the masked part starts from at a strength below 1. surroundings removes a thing. [default: original]",
        default="original",
        off=True,
        needs="mask",
        group="Photos",
    )
    mask_fit: str | Unset = setting(
        Choice.of(("cover", "nearest")),
        "nearest samples the mask as diffusers does, and can miss thin strokes. [default: cover]",
        default="cover",
        off=True,
        needs="mask",
        group="Photos",
    )
    only_masked: bool | Unset = setting(
        Switch(),
        "Redraw just the mask's surroundings, at the model's full size.",
        default=False,
        off=True,
        needs="mask",
        group="Photos",
    )
    mask_padding: int | Unset = setting(
        Integer(0, MAX_SIZE),
        "The photo's pixels of context around the mask. [default: 32]",
        default=32,
        needs="only_masked",
        argument="padding_mask_crop",
        group="Photos",
    )
    outpaint: tuple[int, int, int, int] | Unset = setting(
        Margins(), "Extend the photo by so many pixels.", default=(), off=True, needs="init_image", group="Photos"
    )
    control_strength: float | Unset = setting(
        Number(0, 10),
        "How closely the ControlNet is followed. [default: 0.75]",
        default=NO_CONTROL,
        off=True,
        needs="control_image",
        or_needs="mask",
        argument="controlnet_conditioning_scale",
        group="Photos",
    )
    hires: float | Unset = setting(
        Number(1, 8, metavar="SCALE"),
        "Enlarge the picture, and refine it.",
        default=0,
        off=True,
        label="Hires upscale",
        group="Photos",
    )
    hires_strength: float | Unset = setting(
        Number(0, 1), "How much the refining changes. [default: 0.35]", default=0.35, needs="hires", group="Photos"
    )
    hires_steps: int | Unset = setting(
        Integer(0, MAX_STEPS, "0 is the default"),
        "The steps that the refining takes. [default: its strength's share of the steps]",
        default=0,
        off=True,
        needs="hires",
        label="Hires steps",
        group="Photos",
    )
    hires_sampler: str | Unset = setting(
        SAMPLER,
        "[default: the first pass's]",
        default="",
        off=True,
        needs="hires",
        label="Hires sampler",
        group="Photos",
    )
    hires_scheduler: str | Unset = setting(
        SCHEDULER,
        "[default: the first pass's]",
        default="",
        off=True,
        needs="hires",
        label="Hires schedule type",
        group="Photos",
    )
    hires_seed: int | Unset = setting(
        SEED,
        "Refine as ComfyUI's second sampler does, with this seed. [default: go on with the first pass's noise]",
        default=NO_SEED,
        off=True,
        needs="hires",
        label="Hires seed",
        group="Photos",
    )
    hires_tile: int | Unset = setting(
        Integer(0, MAX_SIZE, "0 is off"),
        "Refine in tiles of this side. [default: 1024 for a photo enlarged past 2048x2048, and otherwise 0]",
        default=0,
        needs="hires",
        group="Photos",
    )
    loras: tuple[InputLora, ...] | Unset = setting(
        LorasKind(),
        "A LoRA. It may be given several times.",
        default=(),
        flag="lora",
        field="loras",
        argument="load_lora_weights",
        group="Model",
    )
    tags_as_words: bool | Unset = setting(
        Switch(),
        "Draw a prompt's <lora:...> as words, as ComfyUI does, and load no LoRA for it.",
        default=False,
        off=True,
        group="Model",
    )
    init_image: InputImage | None = setting(
        ImageKind(),
        "A photo to start from.",
        other_flags=("-i", "--init-img"),
        field="image",
        argument="image",
        group="Photos",
    )
    mask: InputImage | None = setting(
        ImageKind(),
        "What to repaint: white on black or on a clear layer, an erased hole, or the photo's own cut-out.",
        needs="init_image",
        argument="mask_image",
        group="Photos",
    )
    control_image: InputImage | None = setting(ImageKind(), "Edges, depth or a pose to follow.", group="Photos")

    @property
    def images(self) -> dict[str, InputImage]:
        return {name: value for name, value in self.given().items() if isinstance(value, InputImage)}

    @property
    def lora_tags(self) -> dict[str, str]:
        """The first `<lora:...>` of each prompt that has one, by the prompt's setting."""
        matches = {name: LORA_TAG.search(getattr(self, name) or "") for name in ("prompt", "negative_prompt")}
        return {name: match[0].strip() for name, match in matches.items() if match}

    @property
    def repaints(self) -> bool:
        return bool(self.mask or self.outpaint)


@dataclass(frozen=True, kw_only=True)
class Request(PictureSettings[None]):
    """All that is asked of one picture. What is None is filled in for the model at hand."""

    def overridden(self, settings: Mapping[str, Any]) -> "Request":
        """Returns the request with these settings, and without any that they contradict."""
        dropped: dict[str, Any] = {replaced: None for name in settings for replaced in REPLACES.get(name, ())}
        for name, each in self.settings().items():
            if each.needs in settings and not settings[each.needs]:
                dropped[name] = None
        if settings.get("guidance") == 0 and settings.get("nag", self.nag) in (None, NO_NAG):
            dropped["negative_prompt"] = None
        return replace(self, **{**dropped, **settings})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Request":
        """Fills in each setting that the request lacks, and can take. Of two that conflict, the first is used."""
        request = self
        # A default such as `hires_steps` can be used only after the one that it needs.
        for name in [*defaults, *defaults]:
            if getattr(request, name) is None and not request._overrules_default(name):
                with contextlib.suppress(InputError):
                    completed = replace(request, **{name: defaults[name]})
                    completed._check_combinations()
                    request = completed
        return request

    def _overrules_default(self, name: str) -> bool:
        if name in ("width", "height"):  # A photo brings its own shape.
            return bool(self.init_image or self.control_image)
        if name == "control_strength":  # With only a mask, it would ask for a ControlNet.
            return not self.control_image
        rivals = [*REPLACES.get(name, ()), *(other for other in REPLACES if name in REPLACES[other])]
        return any(getattr(self, rival) is not None for rival in rivals)

    def nth(self, index: int) -> "Request":
        """Returns one of several pictures. They take the next seeds or, with a variation, the next neighbours."""
        name = "variation_seed" if self.variation else "seed"
        changes: dict[str, Any] = {name: consecutive_seeds(getattr(self, name) or 0, index + 1)[-1]}
        return replace(self, **changes)

    def check(self) -> None:
        """Refuses what no model could draw. `Engine.prepare` begins with this."""
        self._check_combinations()
        if self.lora_tags and not self.tags_as_words:
            name, tag = next(iter(self.lora_tags.items()))
            raise InputError(
                f"`{name}` has {shown(tag)}, which would be drawn as words; "
                "give its file with `loras`, or its folder with `models_dir`"
            )

    def _check_combinations(self) -> None:
        for name, value in self.given().items():
            needed = self.settings()[name].needs_one_of
            if needed and value is not False and all(getattr(self, other) is None for other in needed):
                alternatives = " or ".join(f"`{other}`" for other in needed)
                raise InputError(f"`{name}` is used only with {alternatives}; give that too, or leave it out")
        if self.hires and self.repaints:
            raise InputError("a masked edit keeps the photo's size, so it cannot take `hires`; leave one of them out")
        if self.sigmas and self.scheduler not in (None, "even"):
            raise InputError("`sigmas` replace the `scheduler`; leave one of them out")
        if self.sigmas and self.denoise not in (None, 1):
            raise InputError("every one of `sigmas` runs, so they cannot take a `denoise` below 1; leave one out")
        if self.progressive and self.denoise not in (None, 1):
            raise InputError("`progressive` starts from noise alone, so it cannot take a `denoise` below 1")
        if self.outpaint and (self.only_masked or self.control_image):
            raise InputError("`outpaint` takes neither `only_masked` nor `control_image`; do one after the other")
        if self.progressive and self.images:
            raise InputError(f"`progressive` starts from noise alone, so it cannot take `{next(iter(self.images))}`")
