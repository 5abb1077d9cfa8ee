"""Every field that /sdapi/v1 knows. Each is honoured, is known to change nothing, or is refused by name.

The fields are those of AUTOMATIC1111, Forge Neo and stable-diffusion.cpp's server. scripts/sdapi_doc.py writes the
docs' tables from these.
"""

import enum
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from zimage.request.kinds import shown
from zimage.serve.errors import ApiError


class When(enum.Enum):
    """Outside its case, a field changes nothing in AUTOMATIC1111 either."""

    ALWAYS = ""
    HIRES = "txt2img with `enable_hr`"
    TXT2IMG = "txt2img"
    IMG2IMG = "img2img"
    MASK = "img2img with a `mask`"
    FRESH_NOISE = "a sampler that adds noise"


@dataclass(frozen=True)
class Honoured:
    meaning: str = ""
    setting: str = ""
    """The setting that it decides, which messages call by this field's name."""
    when: When = When.ALWAYS


@dataclass(frozen=True)
class NoEffect:
    reason: str
    when: When = When.ALWAYS


@dataclass(frozen=True)
class Only:
    """It asks for something that zimage lacks, unless it has one of these values."""

    values: tuple[Any, ...]
    when: When = When.ALWAYS


@dataclass(frozen=True)
class SameAs:
    """zimage has one value for this field and the other."""

    other: str
    when: When = When.ALWAYS


Rule = Honoured | NoEffect | Only | SameAs
OFF, EMPTY_LIST = Only((False,)), Only(([],))
# An empty text counts as leaving a field out, so that is all that this allows.
NOTHING = Only(())
NO_CLIP = NoEffect("Z-Image has no CLIP.")
NOT_KEPT = NoEffect("The server keeps no picture of this API, and makes no grid.")

FIELDS: dict[str, Rule] = {
    "prompt": Honoured("A `<lora:name:0.8>` in it is applied.", "prompt"),
    "negative_prompt": Honoured(setting="negative_prompt"),
    "width": Honoured(setting="width"),
    "height": Honoured(setting="height"),
    "steps": Honoured(setting="steps"),
    "cfg_scale": Honoured(setting="guidance"),
    "nag": Honoured("zimage's own field, as `nag`.", "nag"),
    "seed": Honoured(setting="seed"),
    "batch_size": Honoured(),
    "n_iter": Honoured(),
    "distilled_cfg_scale": Honoured("The shift, as in Forge Neo.", "shift"),
    "sampler_name": Honoured("A name from `/samplers`.", "sampler"),
    "sampler_index": Honoured("The same, if there is no `sampler_name`."),
    "scheduler": Honoured("A name from `/schedulers`. `Automatic` and `Uniform` are `Discrete`.", "scheduler"),
    "subseed_strength": Honoured("As `variation`.", "variation"),
    "subseed": Honoured("As `variation_seed`, with a `subseed_strength` above 0.", "variation_seed"),
    "lora": Honoured("A list of `path` and `multiplier`, as in stable-diffusion.cpp.", "loras"),
    "override_settings": Honoured("Its entries are [options](#options)."),
    "denoising_strength": Honoured("For img2img, or with `enable_hr`. The default is 0.75."),
    "enable_hr": Honoured(when=When.TXT2IMG),
    "hr_scale": Honoured("The default is 2.", "hires", When.HIRES),
    "hr_second_pass_steps": Honoured(
        "With 0, the default, as many as the first pass takes.", "hires_steps", When.HIRES
    ),
    "hr_sampler_name": Honoured(setting="hires_sampler", when=When.HIRES),
    "hr_scheduler": Honoured(setting="hires_scheduler", when=When.HIRES),
    "hr_upscaler": Honoured(
        "`Lanczos` or `None`. `Latent`, which clients send when none was chosen, is `Lanczos` too.", when=When.HIRES
    ),
    "init_images": Honoured("One picture, in base64. txt2img refuses it.", "init_image"),
    "mask": Honoured("In base64. If it has a clear part, what is opaque is repainted. txt2img refuses it.", "mask"),
    "resize_mode": Honoured(
        "0, the default, stretches the photo, and 1 crops it. A masked edit keeps the photo's size.",
        "image_fit",
        When.IMG2IMG,
    ),
    "mask_marks": Honoured("zimage's own field, as `mask_marks`.", "mask_marks", When.MASK),
    "mask_blur": Honoured("`mask_blur` is 2.5 times this. The default is 4.", "mask_blur", When.MASK),
    "inpainting_fill": Honoured(
        "0, the default, fills from the surroundings, and 1 keeps the original. 2 and 3 need a strength of 1.",
        "mask_fill",
        When.MASK,
    ),
    "inpaint_full_res": Honoured("As `only_masked`. It is on by default.", "only_masked", When.MASK),
    "inpaint_full_res_padding": Honoured("For `inpaint_full_res`. The default is 0.", "mask_padding", When.MASK),
    "restore_faces": OFF,
    "tiling": OFF,
    "disable_extra_networks": OFF,
    "styles": EMPTY_LIST,
    "controlnet_units": EMPTY_LIST,
    "extra_images": EMPTY_LIST,
    "script_name": NOTHING,
    "infotext": NOTHING,
    "firstpass_image": NOTHING,
    "latent_mask": NOTHING,
    "init_latent": NOTHING,
    "alwayson_scripts": Only(({},)),
    "refiner_checkpoint": Only(("None", "none")),
    "seed_resize_from_w": Only((-1, 0)),
    "seed_resize_from_h": Only((-1, 0)),
    "s_churn": Only((0,)),
    "s_min_uncond": Only((0,)),
    # A picture that was not sent would be lost.
    "send_images": Only((True,)),
    "eta": Only((1,), When.FRESH_NOISE),
    "s_noise": Only((1,), When.FRESH_NOISE),
    "firstphase_width": Only((0,), When.TXT2IMG),
    "firstphase_height": Only((0,), When.TXT2IMG),
    "hr_resize_x": Only((0,), When.HIRES),
    "hr_resize_y": Only((0,), When.HIRES),
    "hr_checkpoint_name": Only(("Use same checkpoint",), When.HIRES),
    "hr_additional_modules": Only(([], ["Use same choices"]), When.HIRES),
    "hr_prompt": SameAs("prompt", When.HIRES),
    "hr_negative_prompt": SameAs("negative_prompt", When.HIRES),
    "hr_cfg": SameAs("cfg_scale", When.HIRES),
    "hr_distilled_cfg": SameAs("distilled_cfg_scale", When.HIRES),
    "initial_noise_multiplier": Only((1,), When.IMG2IMG),
    "inpainting_mask_invert": Only((0,), When.MASK),
    "mask_round": Only((True,), When.MASK),
    "mask_blur_x": SameAs("mask_blur", When.MASK),
    "mask_blur_y": SameAs("mask_blur", When.MASK),
    "save_images": NOT_KEPT,
    "do_not_save_samples": NOT_KEPT,
    "do_not_save_grid": NOT_KEPT,
    "clip_skip": NO_CLIP,
    "image_cfg_scale": NoEffect("It is for InstructPix2Pix."),
    "s_tmin": NoEffect("It is for `s_churn`."),
    "s_tmax": NoEffect("It is for `s_churn`."),
    "refiner_switch_at": NoEffect("It is for `refiner_checkpoint`."),
    "script_args": NoEffect("It is for `script_name`."),
    "override_settings_restore_afterwards": NoEffect("No option has a second value."),
    **dict.fromkeys(("include_init_images", "comments", "force_task_id"), NoEffect("It is not about the picture.")),
    **dict.fromkeys(("url", "auth"), NoEffect("SillyTavern passes on its own connection settings.")),
}

OPTIONS: dict[str, Rule] = {
    "sd_model_checkpoint": Honoured("The one model of `/sd-models`. Any other is an error."),
    "sd_vae": Only(("Automatic", "None", "auto")),
    "forge_additional_modules": EMPTY_LIST,
    "samples_format": Only(("png",)),
    "randn_source": Only(("CPU",)),
    "img2img_fix_steps": Only((False,), When.IMG2IMG),
    "img2img_color_correction": Only((False,), When.IMG2IMG),
    "token_merging_ratio": Only((0,)),
    "eta_noise_seed_delta": Only((0,), When.FRESH_NOISE),
    "CLIP_stop_at_last_layers": NO_CLIP,
    **dict.fromkeys(("samples_save", "grid_save", "return_grid"), NOT_KEPT),
    **dict.fromkeys(("live_previews_enable", "show_progress_every_n_steps"), NoEffect("`/progress` has no picture.")),
}


def given_fields(body: Any, what: str) -> dict[str, Any]:
    """Clients send null or an empty text for a field that they leave out."""
    if not isinstance(body, dict):
        raise ApiError(f"{what} must be a JSON object, and not {shown(body)}")
    return {name: value for name, value in body.items() if value not in (None, "")}


def check_fields(table: Mapping[str, Rule], given: Mapping[str, Any], cases: Collection[When]) -> None:
    """Refuses a field that is unknown, or that asks in one of these cases for what zimage lacks."""
    for name, value in given.items():
        rule = table.get(name)
        if rule is None:
            message = f"zimage does not know {shown(name)}, so it cannot draw what that asks for; leave it out"
            raise ApiError(message, name[:40], code="unknown_parameter")
        if rule.when not in cases:
            continue
        if isinstance(rule, Only) and value not in rule.values:
            raise ApiError(f"{name} is {shown(value)}, but zimage has no {name}; leave it out", name)
        if isinstance(rule, SameAs) and value != given.get(rule.other):
            message = f"{name} {shown(value)} differs from {rule.other}, and zimage has one value for both"
            raise ApiError(f"{message}; leave it out", name)


def check_options(options: Mapping[str, Any], model: str, cases: Collection[When] = tuple(When)) -> None:
    check_fields(OPTIONS, options, cases)
    asked = str(options.get("sd_model_checkpoint", model))
    # AUTOMATIC1111's titles add the file's ending, and a hash in brackets.
    without_hash = re.sub(r" \[[0-9a-f]+\]$", "", asked)
    if asked != model and without_hash not in (model, f"{model}.safetensors", f"{model}.gguf"):
        message = f"sd_model_checkpoint {shown(asked)} is not here; the only model is {model}"
        raise ApiError(message, "sd_model_checkpoint", code="model_not_found")
