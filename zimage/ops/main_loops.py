"""Launches one of the two GEMM main loops with an epilogue, where that beats the library."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel, tensor_map
from zimage.ops import contest
from zimage.ops.launching import ceil_div, on_hopper, require_rows
from zimage.ops.op import current_policy, require
from zimage.ops.tiles import CLUSTER, WEIGHT_ROWS, Tile, band_rows, choose_tile, tiles_for
from zimage.ops.variants import TYPE_NAMES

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
def _source(epilogue: type[Epilogue], operand: torch.dtype, result: torch.dtype, tile: Tile | None) -> Source:
    types = ("OPERAND", TYPE_NAMES[operand]), ("RESULT", TYPE_NAMES[result])
    macros = (("EPILOGUE", epilogue.__name__), ("ENTRY", epilogue.op), *types)
    if tile is None:
        return Source("gemm/sm80.cu", macros, oldest_sm=80)
    return Source(
        "gemm/sm90.cu", (*macros, ("TOKENS", str(tile.tokens)), ("STAGES", str(tile.stages))), hopper_only=True
    )


def sources(
    epilogue: type[Epilogue], operand: torch.dtype = torch.bfloat16, result: torch.dtype = torch.bfloat16
) -> tuple[Source, ...]:
    return tuple(_source(epilogue, operand, result, tile) for tile in (None, *tiles_for(operand.itemsize)))


def multiply(
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    library: Callable[[], Tensor] | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """x: [tokens, depth], weight: [rows, depth]. `library` is the kernel's rival, if one computes the same."""
    require(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "the shapes differ")
    require_rows(x, x, weight)
    require(len(weight) % (16 if epilogue.gated else 8) == 0, "the width is not a multiple of 8")
    require(card(x.device).sm >= 80, "the card's tensor cores are older than SM80")
    ours = functools.partial(_hopper if on_hopper(x.device) else _sm80, x, weight, epilogue, dtype or x.dtype)
    if library and not current_policy().demand:
        require(len(x) >= FEWEST_TOKENS, f"cuBLAS is faster below {FEWEST_TOKENS} tokens")
        if not on_hopper(x.device):
            shape = f"{epilogue.op}-{TYPE_NAMES[x.dtype]}-{len(weight)}x{x.shape[1]}-{1 << len(x).bit_length() - 1}"
            require(contest.wins(x.device, shape, ours, library), "cuBLAS measured faster on this card")
    return ours()


def _problem(
    x: Tensor, weight: Tensor, epilogue: Epilogue, dtype: torch.dtype, row_tokens: int
) -> tuple[Tensor, Problem]:
    tokens, depth = x.shape
    out = x.new_empty((tokens, len(weight) // 2 if epilogue.gated else len(weight)), dtype=dtype)
    return out, Problem(out.data_ptr(), tokens, out.shape[1], depth, band_rows(tokens, depth * x.itemsize, row_tokens))


def _hopper(x: Tensor, weight: Tensor, epilogue: Epilogue, dtype: torch.dtype) -> Tensor:
    multiprocessors = card(x.device).multiprocessors
    tile = choose_tile(len(x), len(weight), multiprocessors, x.itemsize)
    out, problem = _problem(x, weight, epilogue, dtype, CLUSTER * tile.tokens)
    kernel(_source(type(epilogue), x.dtype, dtype, tile), epilogue.op, x.device, 227 * 1024)(
        multiprocessors // CLUSTER * CLUSTER, 384, tensor_map(x, tile.tokens), tensor_map(weight, 64), problem, epilogue
    )
    return out


def _sm80(x: Tensor, weight: Tensor, epilogue: Epilogue, dtype: torch.dtype) -> Tensor:
    out, problem = _problem(x, weight, epilogue, dtype, SM80_TOKENS)
    kernel(_source(type(epilogue), x.dtype, dtype, None), epilogue.op, x.device, 96 * 1024)(
        ceil_div(len(x), SM80_TOKENS) * ceil_div(len(weight), WEIGHT_ROWS),
        256,
        *(x, x.stride(0), weight, weight.stride(0), problem, epilogue),
    )
    return out
