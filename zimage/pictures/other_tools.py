"""The settings in pictures from AUTOMATIC1111, Forge and ComfyUI. They come from strangers, and are only data."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from zimage.errors import InputError
from zimage.pictures.metadata import Metadata
from zimage.pictures.reading import exif_of
from zimage.request.request import Request

ENTRY = re.compile(r'\s*([^:,]{1,60}):\s*("(?:[^"\\]|\\.)*"|[^,]*)(?:,|$)')
WEIGHTED_WORDS = re.compile(r"\([^()]{1,300}:\s*[\d.]+\)")
LABELS = {"Steps": "steps", "Sampler": "sampler", "Seed": "seed", "CFG scale": "guidance", "Shift": "shift"}
LABELS |= {"Schedule type": "scheduler", "Denoising strength": "strength"}
# These describe a picture, or have no effect on Z-Image's.
REMARKS = re.compile(
    r"Version|.*[Hh]ash(es)?|Clip skip|Emphasis|Created Date|Civitai .*|Diffusion in Low Bits|Module \d+|VAE|User"
)
NEUTRAL_VALUES = {"RNG": "CPU", "Schedule type": "Automatic", "Beta schedule alpha": "0.6", "Beta schedule beta": "0.6"}
# Each loader's input, and the settings that it gives.
LOADERS = {
    "unet_name": ("diffusion_model",),
    "clip_name": ("llm",),
    "vae_name": ("vae",),
    "ckpt_name": ("diffusion_model", "llm", "vae"),
}
KNOWN_NODES = re.compile(
    r"KSampler|(UNET|CLIP|VAE)Loader|(Unet|CLIP)LoaderGGUF|CheckpointLoaderSimple|LoraLoader(ModelOnly)?|"
    r"ModelSamplingAuraFlow|CLIPTextEncode|ConditioningZeroOut|Empty(SD3)?LatentImage|VAE(En|De)code(Tiled)?|"
    r"(Load|Save|Preview)Image|SaveAnimatedWEBP|Primitive\w+|(Markdown)?Note"
)


@dataclass
class Recipe:
    typed: dict[str, Any] = field(default_factory=dict)
    """The settings, each as its flag would take it."""
    files: dict[str, str] = field(default_factory=dict)
    loras: list[tuple[str, Any]] = field(default_factory=list)
    obstacles: set[str] = field(default_factory=set)
    """The names of what zimage cannot do."""

    def request(self) -> Request:
        return Request(**{name: Request.settings()[name].as_flag.parse(value) for name, value in self.typed.items()})


def recipe_of(metadata: Metadata) -> Recipe | None:
    try:
        if metadata.text and "Steps: " in metadata.text and not metadata.text.startswith("{"):
            recipe = _from_text(metadata.text)
        elif graph := _graph_text(metadata):
            recipe = _from_graph(json.loads(graph))
        else:
            return None
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"its settings cannot be read ({type(error).__name__}: {str(error)[:80]})") from None
    if WEIGHTED_WORDS.search(str(recipe.typed.get("prompt"))):
        recipe.obstacles.add("word weights")
    return recipe


def _from_text(text: str) -> Recipe:
    words, _, last_line = ("\n" + text.replace("\r\n", "\n")).rpartition("\nSteps: ")
    prompt, _, negative = words.partition("\nNegative prompt:")
    recipe = Recipe({"prompt": prompt.strip(), "negative_prompt": negative.strip()})
    for label, value in ENTRY.findall("Steps: " + last_line.partition("\n")[0]):
        value = json.loads(value) if value.startswith('"') else value.strip()
        if label == "Size":
            recipe.typed["width"], recipe.typed["height"] = value.split("x")
        elif label == "Model":
            recipe.files["diffusion_model"] = value
        elif NEUTRAL_VALUES.get(label) == value or REMARKS.fullmatch(label):
            continue
        elif label in LABELS:
            recipe.typed[LABELS[label]] = value
        else:
            recipe.obstacles.add(label)
    return recipe


def _graph_text(metadata: Metadata) -> str | None:
    """A WebP has the graph in an EXIF field, after `prompt:`."""
    if isinstance(graph := metadata.image.info.get("prompt"), str):
        return graph
    fields = (value for value in exif_of(metadata.image).values() if isinstance(value, str))
    graph = next((value[7:] for value in fields if value.lower().startswith("prompt:")), metadata.text)
    return graph if graph and graph.lstrip().startswith("{") else None


def _from_graph(graph: dict[str, Any]) -> Recipe:
    def source(link: list[Any]) -> tuple[str, dict[str, Any]]:
        node = graph[str(link[0])]
        return node["class_type"], node["inputs"]

    def value(given: Any) -> Any:
        return source(given)[1].get("value") if isinstance(given, list) else given

    kinds = [node["class_type"] for node in graph.values()]
    recipe = Recipe(obstacles={kind for kind in kinds if not KNOWN_NODES.fullmatch(kind)})
    samplers = [node["inputs"] for node in graph.values() if node["class_type"] == "KSampler"]
    if len(samplers) != 1:
        others = f", and {', '.join(sorted(recipe.obstacles))[:200]}" if recipe.obstacles else ""
        raise InputError(f"its workflow has {len(samplers)} KSampler nodes{others}; zimage follows exactly one")
    [sampler] = samplers
    names = {"seed": "seed", "steps": "steps", "cfg": "guidance", "sampler_name": "sampler", "scheduler": "scheduler"}
    typed = recipe.typed = {setting: value(sampler[name]) for name, setting in names.items()} | {"shift": 3}

    typed["prompt"] = value(source(sampler["positive"])[1].get("text"))
    if float(typed["guidance"]) != 1:
        kind, negative = source(sampler["negative"])
        typed["negative_prompt"] = value(negative.get("text", ""))
        recipe.obstacles |= {kind} - {"CLIPTextEncode"}
    _, latent = source(sampler["latent_image"])
    typed |= {side: value(latent[side]) for side in ("width", "height") if side in latent}
    if value(latent.get("batch_size", 1)) != 1:
        recipe.obstacles.add("batch_size")
    if (denoise := float(value(sampler.get("denoise", 1)))) < 1 or "pixels" in latent:
        # ComfyUI runs all its steps, as the end of a longer schedule.
        whole = int(int(typed["steps"]) / denoise)
        typed |= {"steps": whole, "strength": int(typed["steps"]) / whole}

    chain: list[dict[str, Any]] = []
    link = sampler["model"]
    while link and len(chain) <= len(graph):
        chain.append(source(link)[1])
        link = chain[-1].get("model")
    for inputs in reversed(chain):
        if "shift" in inputs:
            typed["shift"] = value(inputs["shift"])
        if "lora_name" in inputs:
            recipe.loras.append((str(inputs["lora_name"]), value(inputs["strength_model"])))
    for key, settings in reversed(LOADERS.items()):
        for inputs in (node["inputs"] for node in graph.values() if key in node["inputs"]):
            recipe.files |= dict.fromkeys(settings, str(inputs[key]))
    recipe.typed = {name: each for name, each in typed.items() if each is not None}
    return recipe
