"""What a command says before it draws."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from zimage.notices import tell
from zimage.request.kinds import shown
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.request.resolved import Resolved
from zimage.service.cluster import RayOptions
from zimage.service.opening import open_engine

if TYPE_CHECKING:
    from zimage.engine import Engine

ALWAYS_SHOWN = ("prompt", "negative_prompt", "width", "height", "steps", "seed", "guidance", "sigmas")
WILDCARD = re.compile(r"\{[^{}|]*\|[^{}]*\}|__[^\W_][\w/*. -]{0,100}?__")
WORD_WEIGHT = re.compile(r"\(\([^()]+\)\)|\([^():]*[^\s\d():] ?: ?[\d.]+ ?\)")


def tell_of_syntax(requests: Iterable[Request], expands_wildcards: bool) -> None:
    """Other tools give these signs a meaning, so one line says that here they are only words."""
    texts = dict.fromkeys(text for request in requests for text in (request.prompt, request.negative_prompt) if text)
    reasons = {} if expands_wildcards else {WILDCARD: "--wildcards expands it"}
    reasons[WORD_WEIGHT] = "Z-Image does not weight words"
    sentences = []
    for pattern, reason in reasons.items():
        if match := next(filter(None, map(pattern.search, texts)), None):
            sentences.append(f"{shown(match[0])} is drawn as words: {reason}.")
    if sentences:
        tell(" ".join(sentences))


def open_model(spec: ModelSpec) -> "Engine":
    engine = open_engine(spec)
    introduce(spec)
    return engine


def introduce(spec: ModelSpec) -> None:
    if spec.model == "demo" and spec.diffusion_model is None:
        tell('This is the demo model, not Z-Image. It draws one shape, such as "a blue square in the top left".')


def announce(engine: "Engine", request: Resolved, ray: RayOptions | None = None) -> None:
    from zimage.devices import dtype_name
    from zimage.engine import faster_mode

    parts = [f"{request.width}x{request.height}", f"{request.steps} steps", f"seed {request.seed}"]
    parts.append(f"CFG scale {request.guidance + 1:g}")
    for name, value in request.recorded_settings().items():
        if name not in ALWAYS_SHOWN:
            parts.append(_in_words(name, value))
    parts += (f"LoRA {lora.loaded.name} at {lora.strength:g}" for lora in request.loras)
    model = engine.description
    if ray:
        parts.append(f"{model.variant} on {ray.workers} {'worker' if ray.workers == 1 else 'workers'}")
    else:
        quant = f" with {model.quant}" if model.quant else ""
        attention = f", {model.attention} attention," if model.attention else ""
        parts.append(f"{model.variant} in {dtype_name(model.dtype)}{quant}{attention} on {model.device}")
    tell(", ".join(parts))
    needs_no_hint = ray or model.spec.quant or model.is_stored_quantized or model.name == "demo"
    if not needs_no_hint and (hint := faster_mode(model.device)):
        tell(hint)
    # The engine itself prints a plan that streams, when it moves the layers.
    if not ray and not (plan := engine.plan(request)).streams:
        tell(str(plan))


def _in_words(setting: str, value: object) -> str:
    name = setting.replace("_", " ")
    if value is True:
        return name
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
