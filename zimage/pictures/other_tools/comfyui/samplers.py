"""One sampler of a graph, with the prompts and the model that are wired to it."""

from typing import Any

from zimage.pictures.other_tools.comfyui.graph import Node
from zimage.pictures.other_tools.comfyui.nodes import FLUX_TYPES, Job
from zimage.pictures.other_tools.comfyui.prompts import unescaped
from zimage.pictures.other_tools.comfyui.translating import Translator
from zimage.pictures.other_tools.rules import refuse_field
from zimage.request.kinds import shown
from zimage.request.seeds import MAX_SEED

# A custom sampler takes these parts. Each has inputs that a KSampler has itself, under the names on the right.
PARTS = {
    "noise": {"noise_seed": "seed"},
    "guider": {
        "model": "model",
        "conditioning": "positive",
        "positive": "positive",
        "negative": "negative",
        "cfg": "cfg",
    },
    "sampler": {"sampler_name": "sampler_name"},
    "sigmas": {"model": "model_of_sigmas", "scheduler": "scheduler", "steps": "steps", "denoise": "denoise"},
}
SETTINGS = {"steps": "steps", "cfg": "guidance", "sampler_name": "sampler", "scheduler": "scheduler"}
TEXT_INPUTS = ("text", "prompt", "user_prompt")
MODEL_PATCHES = (Job.LORA, Job.SHIFT, Job.SPEED, Job.CONTROL)
# ComfyUI has this shift for the base model too.
DEFAULT_SHIFT = 3
# This keeps only the last `steps` of a schedule that has more, and is too near 1 to lengthen it.
NEARLY_WHOLE = 0.9999


def read_sampler(translator: Translator, sampler: Node) -> Node | None:
    """Returns the node that loads its control image, if it has one.

    An unknown sampler is refused, but inputs with the usual names are still read, for `inspect` and `--without`.
    """
    recipe = translator.recipe
    translator.accepts(sampler, Job.SAMPLER)
    inputs = _as_ksampler(translator, sampler)
    seed = translator.value_for("seed", inputs.get("seed"))
    if seed is not None:
        # ComfyUI's seeds have 64 bits, of which torch's CPU generator reads only the low 32.
        recipe.set("seed", seed % MAX_SEED if isinstance(seed, int) and seed > MAX_SEED else seed)
    for name, setting in SETTINGS.items():
        translator.set(setting, inputs.get(name))
    translator.set("denoise", inputs.get("denoise", 1))
    if "model_of_sigmas" in inputs and recipe.settings.get("scheduler") == "ddim_uniform":
        _drop_extra_steps(translator)
    if "end_at_step" in inputs:
        _check_last_step(translator, inputs["end_at_step"])

    model_nodes = translator.read_file("diffusion_model", inputs.get("model"), *MODEL_PATCHES)
    for node in model_nodes:
        if node.job == Job.LORA:
            _read_loras(translator, node)
    _read_shift(translator, inputs.get("model_of_sigmas", inputs.get("model")))
    _read_prompt(translator, "prompt", inputs.get("positive"), set(model_nodes))
    if recipe.settings.get("guidance") != 0 and "negative" in inputs:
        _read_prompt(translator, "negative_prompt", inputs["negative"], set(model_nodes))
    return _read_control(translator, [node for node in model_nodes if node.job == Job.CONTROL])


def _as_ksampler(translator: Translator, sampler: Node) -> dict[str, Any]:
    """Returns the sampler's inputs and those of its parts, under a KSampler's names."""
    inputs = dict(sampler.inputs)
    if "noise_seed" in inputs:
        inputs["seed"] = inputs["noise_seed"]
    for part, names in PARTS.items():
        for node in translator.graph.trail(sampler.inputs.get(part), part):
            translator.accepts(node, Job.SAMPLER_PART)
            inputs |= {usual: node.inputs[name] for name, usual in names.items() if name in node.inputs}
            if node.kind == "BasicGuider":
                inputs["cfg"] = 1
    return inputs


def _drop_extra_steps(translator: Translator) -> None:
    """ddim_uniform can have more steps than were asked for. KSampler runs them all, but BasicScheduler does not."""
    if translator.recipe.settings.get("denoise") == 1:
        translator.recipe.set("denoise", NEARLY_WHOLE)


def _check_last_step(translator: Translator, given: Any) -> None:
    last_step, settings = translator.value_or_none(given), translator.recipe.settings
    steps = settings.get("steps", 0)
    # ddim_uniform can take up to twice the steps that were asked for.
    most_steps = 2 * steps if settings.get("scheduler") == "ddim_uniform" else steps
    if not isinstance(last_step, int) or last_step < most_steps:
        refuse_field(translator.recipe, "end_at_step", last_step)


def _read_shift(translator: Translator, model: Any) -> None:
    """The last node that sets the shift counts."""
    nodes = translator.graph.trail(model, "model")
    accepted = [node for node in nodes if translator.accepts(node, Job.LOADER, *MODEL_PATCHES)]
    shifts = [node.inputs.get("shift") for node in accepted if node.job == Job.SHIFT]
    translator.set("shift", shifts[0] if shifts else DEFAULT_SHIFT)


def _read_loras(translator: Translator, node: Node) -> None:
    if node.kind.startswith("LoraLoader"):
        file = translator.value_for("loras", node.inputs.get("lora_name"))
        translator.recipe.add_lora(file, translator.value_for("loras", node.inputs.get("strength_model")))
        return
    for name, slot in node.inputs.items():
        if not name.startswith("lora_"):
            continue
        if not isinstance(slot, dict):
            translator.recipe.need("loras", f"{shown(name)} of {node} is not understood")
        elif slot.get("on") and slot.get("lora") != "None":
            translator.recipe.add_lora(slot.get("lora"), slot.get("strength"))


def _read_prompt(translator: Translator, setting: str, wire: Any, model_nodes: set[Node]) -> None:
    """An unknown encoder is refused, but a text with a usual name is still read."""
    recipe = translator.recipe
    own_input = "positive" if setting == "prompt" else "negative"
    nodes = translator.graph.trail(wire, "conditioning", own_input)
    for node in nodes:
        if node.job == Job.NO_PROMPT and setting == "negative_prompt":
            # What lies behind it is the positive prompt, which must not become the negative one.
            recipe.refuse(node.kind, f"{node}, with a CFG above 1", setting)
            return
        translator.accepts(node, Job.PROMPT)
    encoder_inputs = nodes[-1].inputs if nodes else {}
    given = next((encoder_inputs[name] for name in TEXT_INPUTS if name in encoder_inputs), None)
    text = translator.value_for(setting, given)
    if text is not None:
        recipe.set(setting, unescaped(text) if isinstance(text, str) else text)
    _read_text_encoder(translator, encoder_inputs.get("clip"), model_nodes)


def _read_text_encoder(translator: Translator, wire: Any, model_nodes: set[Node]) -> None:
    for node in translator.read_file("llm", wire, Job.LORA):
        if node.job == Job.LORA and node not in model_nodes:
            translator.refuse(node)  # It is a LoRA for the text encoder alone.
        elif (clip_type := translator.value_or_none(node.inputs.get("type"))) in FLUX_TYPES:
            refuse_field(translator.recipe, "type", clip_type)


def _read_control(translator: Translator, nodes: list[Node]) -> Node | None:
    if not nodes:
        return None
    first, *others = nodes
    for node in others:
        translator.recipe.refuse("second ControlNet", f"a second ControlNet, in {node}")
    translator.read_file("control_net", first.inputs.get("model_patch"))
    translator.read_file("vae", first.inputs.get("vae"))
    translator.set("control_strength", first.inputs.get("strength"))
    loader = translator.loaded_picture(first.inputs.get("image"))
    translator.need_picture("control_image", loader)
    # It resizes the picture in another way, and gives version 2 a grey photo where the authors give zeros.
    translator.recipe.differ("its way of preparing a ControlNet's input")
    return loader
