"""From the nodes between a graph's first latent and its saved picture, to our passes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from zimage.errors import InputError
from zimage.pictures.other_tools.comfyui.graph import Graph, Node, is_wire
from zimage.pictures.other_tools.comfyui.nodes import Job
from zimage.pictures.other_tools.comfyui.samplers import read_sampler
from zimage.pictures.other_tools.comfyui.translating import PICTURE_INPUTS, Translator
from zimage.pictures.other_tools.recipe import Recipe
from zimage.request.request import Request

TOOL = "ComfyUI"
# The picture passes from node to node through one of these inputs, as pixels or as a latent.
CARRIERS = ("latent_image", "samples", "latent", *PICTURE_INPUTS)
# Our hires pass has its own value of these settings.
HIRES_SETTINGS = {
    "seed": "hires_seed",
    "steps": "hires_steps",
    "sampler": "hires_sampler",
    "scheduler": "hires_scheduler",
    "denoise": "hires_strength",
}
# It shares these with the first pass.
SHARED_SETTINGS = (
    *("prompt", "negative_prompt", "guidance", "shift", "loras", "diffusion_model", "llm"),
    *("control_net", "control_image", "control_strength"),
)
LATENT_ZOOM = 8
MAX_OUTPUTS = 16


def read_graph(entries: Mapping[str, Any]) -> list[Recipe]:
    """Returns a recipe for each different picture that the graph saves."""
    if isinstance(entries.get("nodes"), list):
        raise InputError("it is in the editor's format; open it in ComfyUI, and save it with Export (API)")
    graph = Graph(entries)
    recipes: list[Recipe] = []
    for output in _outputs(graph):
        trail = graph.trail([output.id, 0], *CARRIERS)[::-1]
        if samplers := _samplers(trail):
            recipe = _read_trail(Translator(graph, Recipe(TOOL)), trail, samplers)
            recipe.passed_over = {node.kind for node in graph.nodes.values() if node.job in (None, Job.SAVE)}
            if not any(_draw_the_same(recipe, other, output) for other in recipes):
                recipes.append(replace(recipe, saved_by=f"{output.kind} {output.id[:40]}"))
    if not recipes:
        raise InputError("it has no graph of ComfyUI's in which a sampler leads to a saved picture")
    return recipes


def whole_latents(pixels: int) -> int:
    """ComfyUI rounds a side down to whole pixels of the latent."""
    return pixels - pixels % LATENT_ZOOM


def _outputs(graph: Graph) -> list[Node]:
    """Returns the nodes that may have saved the picture. An unknown one may have, if it takes `images` at an end."""
    savers = [node for node in graph.nodes.values() if node.job == Job.SAVE]
    savers += [node for node in graph.ends() if node.job is None and is_wire(node.inputs.get("images"))]
    outputs = (
        savers
        or [node for node in graph.nodes.values() if node.job == Job.PREVIEW]
        or [node for node in graph.ends() if any(is_wire(node.inputs.get(name)) for name in CARRIERS)]
    )
    if len(outputs) > MAX_OUTPUTS:
        raise InputError(f"its graph saves more than {MAX_OUTPUTS} pictures")
    return outputs


def _draw_the_same(recipe: Recipe, other: Recipe, output: Node) -> bool:
    """An unknown node that takes a picture which is saved already adds no picture of its own."""
    refused = {name: each for name, each in recipe.refused.items() if name != output.kind}
    return replace(recipe, refused=refused, saved_by=other.saved_by) == other


def _samplers(trail: list[Node]) -> list[Node]:
    """An unknown node counts as a sampler if it takes a `latent_image`. Where none does, having `steps` is enough."""
    samplers = [node for node in trail if node.job == Job.SAMPLER or (not node.job and "latent_image" in node.inputs)]
    return samplers or [node for node in trail if not node.job and "steps" in node.inputs][:1]


def _read_trail(translator: Translator, trail: list[Node], samplers: list[Node]) -> Recipe:
    """`trail` runs from the first latent or photo to the node that saves the picture."""
    recipe = translator.recipe
    first = trail.index(samplers[0])
    control_loader = read_sampler(translator, samplers[0])
    _read_start(translator, trail[:first], control_loader)
    if recipe.settings.get("denoise") == 1 and "init_image" not in recipe.needed:
        del recipe.settings["denoise"]  # That is a plain start from noise.
    last = first
    if len(samplers) > 1:
        last = trail.index(samplers[1])
        _read_enlarging(translator, trail[first + 1 : last])
        _read_second_sampler(translator, samplers[1])
    later_samplers = set(samplers[2:])
    for node in trail[last + 1 :]:
        if node in later_samplers:
            recipe.refuse("third pass", f"a third pass, in {node}")
        elif translator.accepts(node, Job.VAE, Job.SAVE, Job.PREVIEW) and node.job == Job.VAE:
            translator.read_file("vae", node.inputs.get("vae"))
    return recipe.finish()


def _read_start(translator: Translator, nodes: list[Node], control_loader: Node | None) -> None:
    recipe = translator.recipe
    accepted = [node for node in nodes if translator.accepts(node, Job.EMPTY_LATENT, Job.PICTURE, Job.VAE)]
    by_job = {node.job: node for node in accepted}
    if Job.EMPTY_LATENT in by_job:
        _read_size(translator, by_job[Job.EMPTY_LATENT], control_loader)
    elif by_job:
        translator.need_picture("init_image", by_job.get(Job.PICTURE))
        recipe.size_from = "init_image"
    else:
        recipe.require("width", "height")
    if Job.VAE in by_job:
        translator.read_file("vae", by_job[Job.VAE].inputs.get("vae"))


def _read_size(translator: Translator, latent: Node, control_loader: Node | None) -> None:
    recipe, graph = translator.recipe, translator.graph
    width, height = (graph.past_switches(latent.inputs.get(side)) for side in ("width", "height"))
    # GetImageSize has the width as its output 0, and the height as its output 1.
    from_one_node = is_wire(width) and width[1] == 0 and height == [width[0], 1]
    if control_loader and from_one_node:
        [measuring] = graph.trail(width)
        is_measured = measuring.job == Job.PICTURE_SIZE and translator.accepts(measuring, Job.PICTURE_SIZE)
        if is_measured and translator.loaded_picture(measuring.inputs.get("image")) is control_loader:
            recipe.size_from = "control_image"
            return
    for side, given in (("width", width), ("height", height)):
        translator.set(side, given)
        if side in recipe.settings:
            recipe.settings[side] = whole_latents(recipe.settings[side])


def _read_enlarging(translator: Translator, nodes: list[Node]) -> None:
    """Reads the nodes between two samplers. Our hires pass decodes, enlarges with Lanczos, and encodes."""
    recipe = translator.recipe
    scale = 1.0
    for node in nodes:
        is_accepted = translator.accepts(node, Job.VAE, Job.ENLARGE, Job.SAVE, Job.PREVIEW)
        if node.job == Job.VAE:
            translator.read_file("vae", node.inputs.get("vae"))
        elif not is_accepted or node.job == Job.ENLARGE:
            # Even a refused node's scale is kept, so that `--without` gives a picture of the same size.
            scale *= _scale_of(translator, node, scale)
    if not nodes:
        recipe.refuse("latent handover", "a latent that goes from one sampler to the next without being decoded")
    if "hires" not in recipe.needed:
        recipe.set("hires", scale)


def _scale_of(translator: Translator, node: Node, earlier_scale: float) -> float:
    """Returns how much a node enlarges the picture. If that cannot be told, the user must give `hires`."""
    settings = translator.recipe.settings
    scales = set()
    if "scale_by" in node.inputs:
        scales.add(_positive(translator.value_or_none(node.inputs["scale_by"])))
    for side in ("width", "height"):
        pixels = translator.value_or_none(node.inputs.get(side, 0))
        if pixels != 0:  # With 0, the side follows from the other one.
            scales.add(_positive(pixels) / (settings[side] * earlier_scale) if side in settings else 0)
    if len(scales) == 1 and 0 not in scales:
        return scales.pop()
    translator.recipe.need("hires", f"the graph does not hold one scale for {node}")
    return 1


def _positive(number: Any) -> float:
    """Returns 0 for anything that cannot be a scale or a side."""
    return number if isinstance(number, int | float) and 0.001 < number < 1e6 else 0


def _read_second_sampler(translator: Translator, sampler: Node) -> None:
    first, second = translator.recipe, Recipe(TOOL)
    read_sampler(Translator(translator.graph, second), sampler)
    first.refused = second.refused | first.refused
    for description in second.differences:
        first.differ(description)
    for name, hires_name in HIRES_SETTINGS.items():
        if name in second.settings:
            first.settings[hires_name] = second.settings[name]
        else:
            first.need(hires_name, second.needed[name])
    if first.size_from == "init_image":
        first.set("hires_tile", 0)  # We would refine a large photo in tiles, which ComfyUI does not.
    for name in SHARED_SETTINGS:
        if _described(second, name) != _described(first, name):
            first.refuse(f"second {name}", f"another `{name}` in the second pass: {_described(second, name)[:200]}")


def _described(recipe: Recipe, name: str) -> str:
    if name in recipe.needed:
        return recipe.needed[name]
    if name in recipe.settings:
        return Request.settings()[name].as_flag.typed(recipe.settings[name])
    if name == "loras" and recipe.loras:
        return ", ".join(map(str, recipe.loras))
    return recipe.files.get(name, "none")
