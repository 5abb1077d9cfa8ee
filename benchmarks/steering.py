"""A step with `nag`, and a four-step TwinFlow picture, in INT8 with INT8 attention."""

import statistics
from dataclasses import replace

from engine import ROUNDS, protocol
from floor import Floor
from quantized import medians, step

from zimage.bench import timing
from zimage.checkpoint.checkpoint import random_checkpoint
from zimage.engine import Engine
from zimage.request.model import VARIANTS, ModelSpec

SIDE = 1024
STEPS = 20
TURBO = {"sampler": "euler", "scheduler": "even", "shift": 3}


def _twinflow() -> Engine:
    """A step costs it what it costs Turbo, so the one model serves both measurements."""
    turbo = random_checkpoint()
    transformer = replace(turbo.transformer, config=replace(turbo.transformer.config, is_twinflow=True))
    checkpoint = replace(turbo, transformer=transformer, variant="twinflow", defaults=VARIANTS["twinflow"])
    engine = Engine(checkpoint, ModelSpec(dtype="bfloat16", quant="int8", attention="int8"))
    engine.load()
    return engine


def measure(_: object) -> dict:
    engine, floor = _twinflow(), Floor(SIDE**2 // 256 + 32)
    # The card's clocks follow its temperature, so the rivals take turns. The first round captures the graphs.
    rounds = [
        {
            "floor_step": timing.mean_step(floor.step_seconds(STEPS)),
            "step": step(engine, SIDE, STEPS, **TURBO),
            "step_with_nag": step(engine, SIDE, STEPS, **TURBO, nag=2, negative_prompt="blurry"),
            "twinflow_picture": statistics.median(timing.image_seconds(engine, protocol(SIDE, 4)) for _ in range(3)),
        }
        for _ in range(1 + ROUNDS)
    ]
    result = medians(rounds[1:])
    return result | {
        "nag_over_step": result["step_with_nag"] / result["step"],
        "twinflow_over_8_floor_steps": result["twinflow_picture"] / (8 * result["floor_step"]),
    }
