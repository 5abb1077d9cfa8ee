"""Attention's time as a prompt grows, and eight-bit attention's error beside comfy-kitchen's."""

import functools

import torch
from floor import DIM, HEADS, KitchenFloor, normal
from older_cards import DEVICE, in_turns

from zimage import ops
from zimage.ops.attention_int8 import outlier_heads
from zimage.ops.core.cases import OperandMaker
from zimage.ops.core.variants import Variant


def _times(tokens: int) -> dict[str, float]:
    heads = normal(tokens, 3, HEADS, DIM // HEADS).unbind(1)
    return in_turns(bf16=functools.partial(ops.attention, *heads), int8=functools.partial(ops.attention_int8, *heads))


def _errors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kitchen: KitchenFloor) -> dict[str, float]:
    truth = ops.attention.reference(q.float(), k.float(), v.float())
    theirs = kitchen.attention(*(x.transpose(0, 1)[None] for x in (q, k, v)))[0].transpose(0, 1).flatten(1)
    results = {"ours": ops.attention_int8(q, k, v), "kitchen": theirs}
    return {name: ((result - truth).norm() / truth.norm()).item() for name, result in results.items()}


def measure(_: object) -> dict:
    make, kitchen = OperandMaker(DEVICE, Variant(torch.bfloat16)), KitchenFloor(32)
    q, k, v = make.normal(3, 4128, 8, 128).bfloat16()
    spiky = v.clone()
    spiky[::97] *= 50
    inputs = {
        "normal": (q, k, v),
        "queries three times larger": (3 * q, k, v),
        "outlier channels and a large mean in k, large v": outlier_heads(make, 4128, 8),
        "outlier tokens in v": (q, k, spiky),
    }
    with ops.policy(demand=True):
        return {
            "errors": {name: _errors(*heads, kitchen) for name, heads in inputs.items()},
            "times": {str(tokens): _times(tokens) for tokens in (1056, *range(4128, 4641, 32), 16_416)},
        }
