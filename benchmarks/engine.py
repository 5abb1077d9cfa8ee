"""zimage with random weights: steps and pictures beside the floor, and how time and memory grow."""

import functools
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch
from floor import Floor, step_flop

from zimage import ops
from zimage.bench import timing
from zimage.bench.protocol import BENCH_STEPS, bench_request
from zimage.engine import Engine
from zimage.model.positions import padded
from zimage.request.model import ModelSpec
from zimage.request.request import Request

ROUNDS = 3
CHAT_TOKENS = 8


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def full_size(quant: str | None = None, dtype: str = "bfloat16", attention: str | None = None) -> Engine:
    engine = Engine.with_random_weights(ModelSpec(dtype=dtype, quant=quant, attention=attention))
    engine.load()
    return engine


def protocol(side: int, steps: int = BENCH_STEPS, **settings: object) -> Request:
    return bench_request(Request(width=side, height=side, **settings), steps)


def draw(engine: Engine, **settings: object) -> None:
    engine.generate(Request(**settings)).to_pil()


def _prompt(tokens: int) -> str:
    return "cat " * (tokens - CHAT_TOKENS)


def _at_size(engine: Engine, size: int) -> dict:
    request = protocol(size)
    timing.measure(engine, request)  # This warms up the engine and the card.
    floor = Floor(size**2 // 256 + 32)
    # The card's clocks follow its temperature, so the rivals take turns.
    rounds = [
        (
            timing.mean_step(floor.step_seconds(request.steps)),
            timing.mean_step(timing.step_seconds(engine, request)),
            statistics.median(timing.image_seconds(engine, replace(request, steps=8)) for _ in range(3)),
        )
        for _ in range(ROUNDS)
    ]
    result = dict(
        zip(("floor_step", "step", "picture"), map(statistics.median, zip(*rounds, strict=True)), strict=True)
    )
    for name, changes in (("unfused_step", {"kernels": False}), ("step_without_hopper_kernels", {"hopper": False})):
        with ops.policy(**changes):
            result[name] = timing.mean_step(timing.step_seconds(engine, replace(request, steps=15)))
    return result


def measure(_: object) -> dict:
    engine = full_size()
    result: dict = {str(size): _at_size(engine, size) for size in (1024, 512)}
    runner, latent = engine._model.load(), torch.randn(16, 128, 128, device="cuda")
    result["vae"] = statistics.median(seconds(lambda: runner.autoencoder.decode(latent)) for _ in range(9))
    runner.prompts.forget()
    result["text_encoder"] = statistics.median(seconds(lambda: runner.prompts.encode("a lovely cat")) for _ in range(9))
    result["profile"] = timing.profile(engine, protocol(1024))
    result["profile"]["kernels"] = dict(list(result["profile"]["kernels"].items())[:12])
    return result


def _draw_anew(engine: Engine, prompts: list[str], width: int, height: int) -> None:
    engine.forget_prompts()
    for prompt in prompts:
        draw(engine, prompt=prompt, width=width, height=height)


def measure_growth(_: object) -> dict:
    engine, rows = full_size(), []
    draw(engine, prompt="a first picture", width=640, height=640)
    for width, height, tokens, count in [
        (512, 512, 11, 1),
        (768, 768, 11, 1),
        (1024, 1024, 11, 1),
        (1024, 1024, 500, 1),
        (1024, 1024, 11, 4),
        (1536, 864, 11, 1),
        (1536, 1536, 11, 1),
        (2048, 2048, 11, 1),
    ]:
        work = functools.partial(_draw_anew, engine, [_prompt(tokens)] * count, width, height)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        first, *later = (seconds(work) for _ in range(3 if width * height * count < 2e6 else 2))
        row = {
            "width": width,
            "height": height,
            "prompt_tokens": tokens,
            "batch": count,
            "first": first,
            "warm": later[-1],
        }
        flop = 8 * count * step_flop(padded(width * height // 256) + padded(tokens))
        rows.append(row | {"flop": flop, "peak_memory_bytes": torch.cuda.max_memory_reserved()})
    del engine, work
    return {"rows": rows, "mixed": _mixed_pictures(full_size())}


def _mixed_pictures(engine: Engine) -> list[dict]:
    """Memory after every 50 of 200 two-step pictures, from 128 to 1024 a side, with prompts of 9 to 500 tokens."""
    rng, readings = random.Random(0), []
    for count in range(1, 201):
        prompt = _prompt(rng.randint(9, 500))
        draw(engine, prompt=prompt, width=16 * rng.randint(8, 64), height=16 * rng.randint(8, 64), steps=2)
        if count % 50 == 0:
            held = {"allocated_bytes": torch.cuda.memory_allocated(), "reserved_bytes": torch.cuda.memory_reserved()}
            readings.append({"pictures": count, "host_bytes": psutil.Process().memory_info().rss} | held)
    return readings
