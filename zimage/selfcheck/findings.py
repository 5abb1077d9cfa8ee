"""Runs the checks. What they find is plain data, with no prompt, path or file name in it."""

import platform
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from zimage import devices, ops
from zimage.bench import quality, timing
from zimage.bench.protocol import WARM_UP_STEPS, bench_request
from zimage.bench.quality import Mode
from zimage.conformance.checking import Outcome, check
from zimage.conformance.trials import trials
from zimage.cuda import verdicts
from zimage.cuda.card import why_no_kernels
from zimage.cuda.launch import compiling_in_background
from zimage.engine import Description, Engine
from zimage.errors import NotEnoughMemoryError, NotFiniteError
from zimage.model import EIGHT_BIT_OPS, PICTURE_OPS
from zimage.notices import tell
from zimage.request.request import Request
from zimage.selfcheck.audit import Audit

PICTURES = 2
TIMED_STEPS = WARM_UP_STEPS + 5
# The same request gives the same picture. Only a VAE that had to work in strips may round otherwise.
LEAST_REPEAT_PSNR = 40
EXACT = "exact"
FP16_MAX = torch.finfo(torch.float16).max
FROM_A_PATH_ON = re.compile(r"""(?<![^\s"'(=])(?:[A-Za-z]:|~|\.*)[\\/].*""", re.DOTALL)
Facts = dict[str, Any]


def find(engine: Engine, request: Request) -> Facts:
    """Returns what `--json` prints. `problems` has a sentence for each thing that is wrong."""
    model = engine.description
    modes = {EXACT: Mode(), **quality.modes_to_compare(engine, request)}
    resolved = engine.prepare(request)
    no_kernels = why_no_kernels(model.device)
    facts = {
        "versions": timing.versions(model.device),
        "system": platform.system(),
        "card": devices.device_name(model.device),
        "model": "demo" if model.name == "demo" else model.variant,
        "is_stored_quantized": model.is_stored_quantized,
        "dtype": devices.dtype_name(model.dtype),
        "width": resolved.width,
        "height": resolved.height,
        "steps": resolved.steps,
        "why_no_kernels": no_kernels and without_paths(no_kernels),
        "cases": _run_cases(model),
        "modes": dict(_try_modes(engine, request, modes)),
        "failed_proofs": [without_paths(f"{entry.name}: {why}") for entry, why in verdicts.failures().items()],
    }
    return facts | {"problems": list(_problems(facts))}


def without_paths(reason: str) -> str:
    """A compiler's or a driver's message may name a file. A path can have spaces, so all the rest is left out."""
    return FROM_A_PATH_ON.sub("...", reason)


def _run_cases(model: Description) -> Facts:
    """Runs the small cases of `zimage ops test`, for the model's ops in the model's type."""
    tell("checking the ops")
    chosen = [
        trial
        for op in (*PICTURE_OPS, *EIGHT_BIT_OPS, ops.attention_int8)
        for trial in trials(op, model.device)
        if trial.variant.dtype == model.activation_dtype and trial.hopper and not (trial.case.large or trial.case.huge)
    ]
    with compiling_in_background(model.device, (source for trial in chosen for source in trial.sources)):
        pass  # The block ends when all have compiled.
    outcomes = [(trial, *check(trial, model.device)) for trial in chosen]
    counts = Counter(outcome for _, outcome, _ in outcomes)
    failures = [without_paths(f"{trial}: {why}") for trial, outcome, why in outcomes if outcome == Outcome.FAILED]
    return {"counts": {str(outcome): counts[outcome] for outcome in Outcome}, "failures": failures}


def _try_modes(engine: Engine, request: Request, modes: dict[str, Mode]) -> Iterator[tuple[str, Facts]]:
    """Yields what each mode does, the exact one first. One model is loaded at a time."""
    exact: list[Image.Image] = []
    for name, mode in modes.items():
        tell(f"drawing in the {name} mode")
        own, requests = quality.in_mode(engine, request, mode)
        try:
            pictures = [generated.to_pil() for generated in own.generate_many(requests[:PICTURES])]
            facts: Facts = {}
            if name == EXACT:
                exact = pictures
            elif exact:
                loss = quality.score(name, pictures, exact)
                facts |= {"psnr": loss.psnr, "ssim": loss.ssim}
            if not (mode.progressive or mode.cache):  # These skip work, and run the exact mode's kernels.
                facts |= _try_kernels(own, requests[0], pictures[0], with_references=name == EXACT)
        except NotEnoughMemoryError:
            facts = {"error": "too little memory"}
        except NotFiniteError:
            facts = {"error": "NaN or infinity"}
        own.unload()
        yield name, facts


def _try_kernels(engine: Engine, request: Request, picture: Image.Image, with_references: bool) -> Facts:
    """The model is loaded, and has drawn `picture` for this request."""
    engine.forget_prompts()
    with (audit := Audit()).watching():
        again = engine.generate(request).to_pil()
    place, peak = max(audit.fp16_peaks.items(), key=lambda item: item[1])
    facts = {
        "it_per_s": _steps_a_second(engine, request),
        "repeat_psnr": quality.psnr(again, picture),
        "blocks": [
            each._asdict() | difference._asdict() | {"share_of_allowed": difference.share}
            for each, difference in audit.differences.items()
        ],
        "calls_not_compared": audit.not_compared,
        "fp16_peak": place._asdict() | {"share_of_range": peak / FP16_MAX},
    }
    if with_references and audit.differences:
        with ops.policy(kernels=False):
            try:
                psnr = quality.psnr(engine.generate(request).to_pil(), picture)
                facts["references"] = {"psnr": psnr, "it_per_s": _steps_a_second(engine, request)}
            except NotEnoughMemoryError:  # They need more than the kernels, for which the memory was planned.
                facts["references"] = {"error": "too little memory"}
    return facts


def _steps_a_second(engine: Engine, request: Request) -> float:
    return 1 / timing.mean_step(timing.step_seconds(engine, bench_request(request, TIMED_STEPS)))


def _problems(facts: Facts) -> Iterator[str]:
    yield from (f"A case failed: {failure}" for failure in facts["cases"]["failures"])
    yield from (f"A kernel did not pass its proof, and is not used: {each}" for each in facts["failed_proofs"])
    for name, mode in facts["modes"].items():
        if "error" in mode:
            yield f"The {name} mode drew no picture: {mode['error']}."
        if mode.get("repeat_psnr", LEAST_REPEAT_PSNR) < LEAST_REPEAT_PSNR:
            yield f"In the {name} mode, one request gave two pictures, with a PSNR of {mode['repeat_psnr']:.1f} dB."
        if wrong := [block for block in mode.get("blocks", ()) if block["share_of_allowed"] > 1]:
            first = wrong[0]
            yield (
                f"In the {name} mode, kernels differ from their references in {len(wrong)} of {len(mode['blocks'])} "
                f"blocks. The first is {where(first)}, whose {first['op']} is off by {first['error']:.2%}; "
                f"{first['allowed']:.2%} is allowed."
            )


def where(block: Facts) -> str:
    return f"{block['network']} {block['block']}".strip()
