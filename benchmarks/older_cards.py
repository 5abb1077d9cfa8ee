"""The code of older cards, run on this one, beside comfy-kitchen's. The times are this card's, not theirs."""

import functools

import torch
from engine import ROUNDS, full_size, protocol
from floor import DIM, HEADS, PRODUCTS, KitchenFloor, normal
from quantized import medians, step

from zimage import ops
from zimage.bench import timing
from zimage.conformance.timing import graphed, race
from zimage.cuda.card import imitating
from zimage.formats.tensor import QuantizedTensor
from zimage.model.projections import EightBit

DEVICE = torch.device("cuda", 0)
ROTATION_GROUP = 256
# The last two are sizes that nothing was tuned to: 768x768 with a long prompt, and 1536x864.
TOKENS = (1056, 4128, 2624, 5216)


def in_turns(**rivals: functools.partial) -> dict[str, float]:
    for rival in rivals.values():
        rival()
    return race(DEVICE, {name: graphed(DEVICE, rival) for name, rival in rivals.items()})


def _our_linear(matrix: EightBit, x: torch.Tensor) -> torch.Tensor:
    return ops.linear(*matrix.operands(x))


def measure_kernels(_: object) -> list[dict]:
    """Each product includes the rotation and quantisation of its input, and attention those of q, k and v."""
    kitchen, rows = KitchenFloor(32), []
    with imitating(89), ops.policy(demand=True):
        for tokens in TOKENS:
            for (features, depth), weight in zip(PRODUCTS, kitchen.weights[0], strict=True):
                x = normal(tokens, depth)
                matrix = EightBit(QuantizedTensor("int8", weight[0].shape, x.dtype, *weight), ROTATION_GROUP)
                times = in_turns(
                    ours=functools.partial(_our_linear, matrix, x), kitchen=functools.partial(kitchen.linear, x, weight)
                )
                rows.append({"name": f"{depth} to {features}", "tokens": tokens} | times)
            qkv = normal(tokens, 3, HEADS, DIM // HEADS)
            times = in_turns(
                ours=functools.partial(ops.attention_int8, *qkv.unbind(1)),
                kitchen=functools.partial(kitchen.attention, *qkv[None].permute(2, 0, 3, 1, 4)),
            )
            rows.append({"name": "attention", "tokens": tokens} | times)
    return rows


def _pictures(*rivals: tuple[int | None, str | None, str]) -> list[float]:
    """Each rival is a card to imitate, a quantisation and a type."""
    engines, rounds = [], []
    for sm, quant, dtype in rivals:
        with imitating(sm):
            engines.append((sm, full_size(quant, dtype)))
    for _ in range(2 + ROUNDS):  # The first two load the kernels, and capture the text encoder's graph.
        rounds.append({})
        for index, (sm, engine) in enumerate(engines):
            with imitating(sm):
                rounds[-1][index] = timing.image_seconds(engine, protocol(1024, 8))
    return list(medians(rounds[2:]).values())


def measure_pictures(_: object) -> dict:
    result: dict = {}
    with imitating(89):
        engine = full_size("int8", attention="int8")
        for size in (1024, 512, 768):
            floor = KitchenFloor(size**2 // 256 + 32)
            rounds = [
                {"kitchen_floor": timing.mean_step(floor.step_seconds(15)), "step": step(engine, size, 15)}
                for _ in range(ROUNDS)
            ]
            result[str(size)] = medians(rounds)
        result["kernels"] = dict(list(timing.profile(engine, protocol(1024))["kernels"].items())[:8])
        del engine, floor
    result["fp16"], result["bf16"] = _pictures((None, None, "float16"), (None, None, "bfloat16"))
    result["sm75_int8"], result["sm89_int8"] = _pictures((75, "int8", "float16"), (89, "int8", "bfloat16"))
    return result
