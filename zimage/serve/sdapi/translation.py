"""From a body of /sdapi/v1 to the fields of our own API. fields.py says what each of theirs means."""

import re
from collections.abc import Mapping
from typing import Any

from zimage.errors import InputError
from zimage.pictures.other_tools.automatic1111 import NEARLY_DISCRETE, PROMPT_SYNTAX, steps_at_strength
from zimage.pictures.other_tools.recipe import SAMPLERS_THAT_ADD_NOISE
from zimage.request.dialects import MENTION, Dialect, first_mentioned
from zimage.request.kinds import Choice, Integer, Number, Switch, shown
from zimage.request.model import VARIANTS
from zimage.request.request import Request
from zimage.request.seeds import random_seed
from zimage.serve.bodies import MAX_COUNT, limited
from zimage.serve.errors import ApiError
from zimage.serve.sdapi.fields import FIELDS, Honoured, When, check_fields, check_options, given_fields

# Clients send Stable Diffusion's values for these fields whatever the model. Turbo is never wanted with so much CFG.
MAX_TURBO_CFG = 3
STABLE_DIFFUSION_FIELDS = (
    *("steps", "cfg_scale", "sampler_name", "sampler_index", "scheduler"),
    *("negative_prompt", "hr_negative_prompt", "hr_cfg"),
)
# AUTOMATIC1111's own. The size, the steps, the guidance and the schedule are left to the model.
DEFAULTS = {
    "denoising_strength": 0.75,
    "hr_scale": 2,
    "resize_mode": 0,
    "mask_blur": 4,
    "inpainting_fill": 0,
    "inpaint_full_res": True,
    "inpaint_full_res_padding": 0,
}
PLAIN_FIELDS = ("prompt", "negative_prompt", "width", "height", "steps", "cfg_scale", "seed", "distilled_cfg_scale")
SAME_AS_FIRST_PASS = ("Use same sampler", "Use same scheduler")
UPSCALERS = Choice.of(("Lanczos", "None", "Latent"))
# Their blur is a Gaussian of so many pixels, which they cut off at this multiple.
MASK_BLUR, BLUR_REACH = Number(0, 100, "try 4"), 2.5


class Translation:
    def __init__(self, body: Any, pictures: Mapping[str, bytes], variant: str, model: str) -> None:
        """`pictures` are the photo and the mask that were taken out of the body."""
        self._given = given_fields(body, "the body")
        self.fields: dict[str, Any] = {}
        """The body of our own API that draws the same."""
        self._values = DEFAULTS | {"cfg_scale": VARIANTS[variant].guidance + 1} | self._given
        self._default_steps = VARIANTS[variant].steps
        self._names = {
            rule.setting: name for name, rule in FIELDS.items() if isinstance(rule, Honoured) and rule.setting
        }
        """Their field for each of our settings."""
        self._differences: list[str] = []
        self._dropped = [] if VARIANTS[variant].guidance else self._drop_stable_diffusions_values()
        options = given_fields(self._given.get("override_settings", {}), "override_settings")
        if options.get("randn_source") != "CPU":
            self._differences.append("its noise, if it makes that on a GPU")

        self._read_basics()
        cases = {When.ALWAYS, When.IMG2IMG if "init_image" in pictures else When.TXT2IMG}
        if "init_image" in pictures:
            self._read_photo()
        elif Switch().parse("enable_hr", self._given.get("enable_hr", False)):
            cases.add(When.HIRES)
            self._read_hires()
        if "mask" in pictures:
            cases.add(When.MASK)
            self._read_mask()
        if any(self.fields.get(name) in SAMPLERS_THAT_ADD_NOISE for name in ("sampler", "hires_sampler")):
            cases.add(When.FRESH_NOISE)
            self._differences.append("the noise that the sampler adds")
        check_fields(FIELDS, self._values, cases)
        check_options(options, model, cases)

    def comments(self, notices: tuple[str, ...]) -> str:
        """Returns a line for each way in which the picture is not simply what was asked for."""
        lines = []
        if self._dropped:
            lines.append(
                f"A cfg_scale above {MAX_TURBO_CFG} is Stable Diffusion's, so Turbo's own settings were used "
                f"in the place of {', '.join(self._dropped)}."
            )
        if self._differences:
            differences = "; ".join(dict.fromkeys(self._differences))
            lines.append(f"Forge may draw other pixels, since it differs in {differences}.")
        # A default that has no effect is nothing that the client asked for.
        lines += [self.respell(notice) for notice in notices if self.field_of(notice) in self._given]
        return "\n".join(lines)

    def respell(self, message: str) -> str:
        """Calls each setting that a message mentions by this API's name for it."""

        def spelled(mention: re.Match[str]) -> str:
            name, relation, _ = mention.groups()
            if name == "guidance":  # Our own API calls it by diffusers' name, whose value is 1 less.
                return Dialect.COLUMNS.respell(mention[0])
            return self._names[name] if name in self._names and not relation else Dialect.API.respell(mention[0])

        return MENTION.sub(spelled, message)

    def field_of(self, message: str) -> str | None:
        setting = first_mentioned(message)
        return self._names.get(setting.name) if setting else None

    def _drop_stable_diffusions_values(self) -> list[str]:
        if Number(0, 1000).parse("cfg_scale", self._values["cfg_scale"]) <= MAX_TURBO_CFG:
            return []
        dropped = [name for name in STABLE_DIFFUSION_FIELDS if name in self._given]
        if "nag" in self._given and "negative_prompt" in dropped:  # Only a client that knows zimage sends that.
            dropped.remove("negative_prompt")
        for name in dropped:
            del self._values[name]
        return dropped

    def _read_basics(self) -> None:
        for name in (*PLAIN_FIELDS, "nag"):
            self._copy(name)
        if "sampler_name" not in self._values:
            self._names["sampler"] = "sampler_index"
        self._set("sampler", self._values.get(self._names["sampler"]))
        self._set("scheduler", self._scheduler("scheduler"))
        batch_size, batches = (
            Integer(1, MAX_COUNT).parse(name, self._values.get(name, 1)) for name in ("batch_size", "n_iter")
        )
        self.fields["n"] = Integer(1, MAX_COUNT, "ask for fewer").check("batch_size times n_iter", batch_size * batches)
        if Number(0, 1).parse("subseed_strength", self._values.get("subseed_strength", 0)):
            self._copy("subseed_strength")
            self._copy("subseed")
            self.fields.setdefault("variation_seed", random_seed())
            self._differences.append("the noise of a subseed")
        if "lora" in self._values:
            self.fields["loras"] = _loras(self._values["lora"])
        prompt = self.fields.get("prompt", "")
        if "<sd_cpp_extra_args>" in prompt:
            raise ApiError("the prompt has <sd_cpp_extra_args>, which would be drawn as words; leave it out", "prompt")
        if PROMPT_SYNTAX.search(prompt):
            self._differences.append("how it reads brackets, BREAK and AND, which are plain words here")

    def _read_hires(self) -> None:
        self._names["hires_strength"] = "denoising_strength"
        self._set("hires_strength", self._values["denoising_strength"])
        self._copy("hr_scale")
        self._copy("hr_second_pass_steps")
        if not self.fields.get("hires_steps"):
            self.fields["hires_steps"] = self.fields.get("steps", self._default_steps)
        if self._values.get("hr_sampler_name") not in SAME_AS_FIRST_PASS:
            self._copy("hr_sampler_name")
        self._set("hires_scheduler", self._scheduler("hr_scheduler"))
        if UPSCALERS.parse("hr_upscaler", self._values.get("hr_upscaler", "Latent")) == "Latent":
            self._differences.append("its Latent upscaler, for which zimage used Lanczos")
        self._differences.append("the noise of the hires pass")

    def _read_photo(self) -> None:
        self._names["strength"] = "denoising_strength"
        self._set("strength", self._values["denoising_strength"])
        if strength := self.fields["strength"]:
            steps = self.fields.get("steps", self._default_steps)
            self.fields["strength"] = steps_at_strength(strength, steps) / steps
        mode = Integer(0, 1, "zimage can only stretch or crop").parse("resize_mode", self._values["resize_mode"])
        self._set("image_fit", "crop" if mode else "stretch")
        self._differences.append("the noise that is added to a photo")

    def _read_mask(self) -> None:
        self._copy("mask_marks")
        self._set("mask_blur", round(BLUR_REACH * MASK_BLUR.parse("mask_blur", self._values["mask_blur"])))
        fill = Integer(0, 3, "try 1").parse("inpainting_fill", self._values["inpainting_fill"])
        # The last two replace the masked latent, of which nothing is left at a strength of 1.
        if fill > 1 and self.fields["strength"] < 1:
            message = f"zimage has inpainting_fill {fill} only at a denoising_strength of 1; send that, or 0 or 1"
            raise ApiError(message, "inpainting_fill")
        self._set("mask_fill", "original" if fill == 1 else "surroundings")
        if Switch().parse("inpaint_full_res", self._values["inpaint_full_res"]):
            self._copy("inpaint_full_res")
            self._copy("inpaint_full_res_padding")
        else:
            self._differences.append("the result's size, which is the photo's own here")
        self._differences.append("how it fills and fades a mask")

    def _scheduler(self, name: str) -> Any:
        title = self._values.get(name)
        if title in SAME_AS_FIRST_PASS:
            return None
        plain = str(title).lower().replace("_", " ")
        if plain.title() in NEARLY_DISCRETE:
            # Forge's Automatic is Karras or Exponential for the DPM++ samplers, and Normal in its newest versions.
            self._differences.append(f"its {plain.title()} schedule, for which zimage used Discrete")
            return "discrete"
        if plain == "kl optimal":
            self._differences.append("its KL Optimal schedule, for which zimage used ComfyUI's")
        return title

    def _copy(self, name: str) -> None:
        rule = FIELDS[name]
        assert isinstance(rule, Honoured)
        self._set(rule.setting, self._values.get(name))

    def _set(self, setting: str, typed: Any) -> None:
        """A value is checked here, so that an error has their name for it."""
        if typed is None:
            return
        ours, theirs = limited(Request.settings()[setting].as_field), self._names[setting]
        try:
            value = ours.kind.parse(theirs, typed)
        except InputError as error:
            raise ApiError(str(error), theirs) from None
        if value is not None:  # A seed of -1 asks for a random one.
            self.fields[ours.name] = value


def _loras(listed: Any) -> list[dict[str, Any]]:
    if not (isinstance(listed, list) and all(isinstance(each, dict) and "path" in each for each in listed)):
        raise ApiError('lora must be a list such as [{"path": "film.safetensors", "multiplier": 0.8}]', "lora")
    for lora in listed:
        if others := [key for key, value in lora.items() if value and key not in ("path", "multiplier")]:
            raise ApiError(f"lora has {shown(others[0])}, which zimage lacks; leave it out", "lora")
    return [{"name": str(lora["path"]), "strength": lora.get("multiplier", 1)} for lora in listed]
