"""Launches one of the two GEMM main loops with an epilogue, where that beats the library."""

import ctypes
import functools
from collections.abc import Callable

from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel, tensor_map
from zimage.ops import contest
from zimage.ops.op import ceil_div, current_policy, on_hopper, require, require_rows
from zimage.ops.tiles import CLUSTER, TILES, WEIGHT_ROWS, Tile, band_rows, choose_tile

# Below this a product is bound by reading its weights, which cuBLAS spreads over more multiprocessors.
FEWEST_TOKENS = 512
SM80_TOKENS = 128


class Problem(ctypes.Structure):
    _fields_ = [("out", ctypes.c_void_p)] + [(name, ctypes.c_int) for name in ("tokens", "features", "depth", "band")]


class Epilogue(ctypes.Structure):
    """The fields of the struct with the subclass's name in epilogues.cuh."""

    op: str
    gated = False


@functools.cache
def _source(epilogue: type[Epilogue], tile: Tile | None) -> Source:
    macros = (("EPILOGUE", epilogue.__name__), ("ENTRY", epilogue.op))
    if tile is None:
        return Source("gemm/sm80.cu", macros, oldest_sm=80)
    return Source(
        "gemm/sm90.cu", (*macros, ("TOKENS", str(tile.tokens)), ("STAGES", str(tile.stages))), hopper_only=True
    )


def sources(epilogue: type[Epilogue]) -> tuple[Source, ...]:
    return tuple(_source(epilogue, tile) for tile in (None, *TILES))


def multiply(x: Tensor, weight: Tensor, epilogue: Epilogue, library: Callable[[], Tensor]) -> Tensor:
    """x: [tokens, depth], weight: [rows, depth]. `library` computes the same without this kernel, as its rival."""
    require(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "the shapes differ")
    require_rows(x, x, weight)
    require(len(weight) > 0 and len(weight) % (16 if epilogue.gated else 8) == 0, "the width is not a multiple of 8")
    require(card(x.device).sm >= 80, "the card has no BF16 tensor cores")
    demanded = current_policy().demand
    require(demanded or len(x) >= FEWEST_TOKENS, f"cuBLAS is faster below {FEWEST_TOKENS} tokens")
    if on_hopper(x.device):
        return _hopper(x, weight, epilogue)
    ours = functools.partial(_sm80, x, weight, epilogue)
    shape = f"{epilogue.op}-{len(weight)}x{x.shape[1]}-{1 << len(x).bit_length() - 1}"
    require(demanded or contest.wins(x.device, shape, ours, library), "cuBLAS measured faster on this card")
    return ours()


def _problem(x: Tensor, weight: Tensor, epilogue: Epilogue, row_tokens: int) -> tuple[Tensor, Problem]:
    tokens, depth = x.shape
    out = x.new_empty((tokens, len(weight) // 2 if epilogue.gated else len(weight)))
    return out, Problem(out.data_ptr(), tokens, out.shape[1], depth, band_rows(tokens, depth, row_tokens))


def _hopper(x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    multiprocessors = card(x.device).multiprocessors
    tile = choose_tile(len(x), len(weight), multiprocessors)
    out, problem = _problem(x, weight, epilogue, CLUSTER * tile.tokens)
    kernel(_source(type(epilogue), tile), epilogue.op, x.device, 227 * 1024)(
        multiprocessors // CLUSTER * CLUSTER, 384, tensor_map(x, tile.tokens), tensor_map(weight, 64), problem, epilogue
    )
    return out


def _sm80(x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    out, problem = _problem(x, weight, epilogue, SM80_TOKENS)
    kernel(_source(type(epilogue), None), epilogue.op, x.device, 96 * 1024)(
        ceil_div(len(x), SM80_TOKENS) * ceil_div(len(weight), WEIGHT_ROWS),
        256,
        *(x, x.stride(0), weight, weight.stride(0), problem, epilogue),
    )
    return out
