"""Launches one of the two GEMM main loops with an epilogue, where that beats the library."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source
from zimage.cuda.launch import kernel, tensor_map
from zimage.formats.tensor import CODE_TYPES
from zimage.ops.core import autotune
from zimage.ops.core.launching import (
    CLUSTER,
    EIGHT_BIT_SM,
    address,
    bf16_sources,
    ceil_div,
    hopper_source,
    on_hopper,
    require_rows,
    whole_clusters,
)
from zimage.ops.core.op import require
from zimage.ops.core.operands import Operand
from zimage.ops.core.policy import current_policy
from zimage.ops.core.variants import TYPE_NAMES, Variant
from zimage.ops.matmul.tiles import SLAB_ROWS, SLABS, WEIGHT_ROWS, Tile, band_rows, choose_tile, tiles_for

# Below this a product is bound by reading its weights, which cuBLAS spreads over more multiprocessors.
MIN_TOKENS = 512
SM80_TOKENS = 128
SM80_THREADS = 256
SM80_SHARED_BYTES = 96 * 1024
SM90_THREADS = 384
SM90_SHARED_BYTES = 227 * 1024


OPERANDS = {**TYPE_NAMES, torch.float8_e4m3fn: "e4m3"}


class Problem(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("out", "token_scales", "row_scales")] + [
        (name, ctypes.c_int) for name in ("tokens", "features", "depth", "band")
    ]


class Epilogue(ctypes.Structure):
    """The fields of the struct with the subclass's name in epilogues.cuh."""

    op: str
    gated = False


def _oldest_sm(operand: torch.dtype) -> int:
    return EIGHT_BIT_SM["fp8"] if operand == torch.float8_e4m3fn else 80


@functools.cache
def _source(epilogue: type[Epilogue], operand: torch.dtype, result: torch.dtype, tile: Tile | None) -> Source:
    macros: dict[str, Any] = {"EPILOGUE": epilogue.__name__, "ENTRY": epilogue.op}
    macros |= {"OPERAND": OPERANDS[operand], "RESULT": TYPE_NAMES[result], "SLAB_ROWS": SLAB_ROWS, "SLABS": SLABS}
    if tile is None:
        macros |= {"TOKENS": SM80_TOKENS, "THREADS": SM80_THREADS, "SHARED_BYTES": SM80_SHARED_BYTES}
        return Source.of("gemm/sm80.cu", Problem, epilogue, oldest_sm=_oldest_sm(operand), **macros)
    macros |= {"TOKENS": tile.tokens, "STAGES": tile.stages, "THREADS": SM90_THREADS, "SHARED_BYTES": SM90_SHARED_BYTES}
    return hopper_source("gemm/sm90.cu", Problem, epilogue, **macros)


def sources(
    epilogue: type[Epilogue], operand: torch.dtype = torch.bfloat16, result: torch.dtype = torch.bfloat16
) -> tuple[Source, ...]:
    return tuple(_source(epilogue, operand, result, tile) for tile in (None, *tiles_for(operand.itemsize)))


def projection_sources(epilogue: type[Epilogue]) -> dict[Variant, tuple[Source, ...]]:
    """Returns the variants of the model's products: BF16, and eight bits to BF16."""
    eight_bits = {Variant(torch.bfloat16, mode): sources(epilogue, codes) for mode, codes in CODE_TYPES.items()}
    return bf16_sources(*sources(epilogue)) | eight_bits


def multiply(
    x: Operand,
    weight: Operand,
    epilogue: Epilogue,
    library: Callable[[], Tensor] | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """x: [tokens, depth], weight: [rows, depth]. `library` is the kernel's rival, if one computes the same."""
    require(len(x.shape) == len(weight.shape) == 2 and x.shape[1] == weight.shape[1], "the shapes differ")
    require(weight.shape[0] % (16 if epilogue.gated else 8) == 0, "the width is not a multiple of 8")
    (a, a_scales), (b, b_scales) = _scaled(x), _scaled(weight)
    require_rows(a, a, b)
    require(card(a.device).sm >= _oldest_sm(a.dtype), f"the card has no tensor cores for {a.dtype}")

    def ours() -> Tensor:
        tokens, rows = len(a), len(b)
        out = a.new_empty((tokens, rows // 2 if epilogue.gated else rows), dtype=dtype or x.dtype)
        problem = Problem(out.data_ptr(), address(a_scales), address(b_scales), *out.shape, a.shape[1])
        (_hopper if on_hopper(a.device) else _sm80)(a, b, problem, epilogue, out.dtype)
        return out

    if library and a_scales is None and not current_policy().demand:
        require(len(a) >= MIN_TOKENS, f"cuBLAS is faster below {MIN_TOKENS} tokens")
        if not on_hopper(a.device):
            shape = f"{epilogue.op}-{OPERANDS[a.dtype]}-{len(b)}x{a.shape[1]}-{1 << len(a).bit_length() - 1}"
            require(autotune.kernel_wins(a.device, shape, ours, library), "cuBLAS measured faster on this card")
    return ours()


def _scaled(x: Operand) -> tuple[Tensor, Tensor | None]:
    if isinstance(x, Tensor):
        return x, None
    scale = x.scale
    require(x.mode in CODE_TYPES and x.data.dtype == CODE_TYPES[x.mode], "the operands are not of eight bits")
    require(scale is not None and scale.shape == (x.shape[0], 1) and scale.is_contiguous(), "no scale is a row's")
    require(scale is not None and (scale.dtype, scale.device) == (torch.float32, x.device), "the scales are not FP32")
    return x.data, scale


def _hopper(x: Tensor, weight: Tensor, problem: Problem, epilogue: Epilogue, dtype: torch.dtype) -> None:
    multiprocessors = card(x.device).multiprocessors
    tile = choose_tile(len(x), len(weight), multiprocessors, x.itemsize)
    problem.band = band_rows(len(x), problem.depth * x.itemsize, CLUSTER * tile.tokens)
    kernel(_source(type(epilogue), x.dtype, dtype, tile), epilogue.op, x.device, SM90_SHARED_BYTES)(
        whole_clusters(x.device),
        SM90_THREADS,
        tensor_map(x, tile.tokens),
        tensor_map(weight, SLAB_ROWS),
        problem,
        epilogue,
    )


def _sm80(x: Tensor, weight: Tensor, problem: Problem, epilogue: Epilogue, dtype: torch.dtype) -> None:
    problem.band = band_rows(len(x), problem.depth * x.itemsize, SM80_TOKENS)
    kernel(_source(type(epilogue), x.dtype, dtype, None), epilogue.op, x.device, SM80_SHARED_BYTES)(
        ceil_div(len(x), SM80_TOKENS) * ceil_div(len(weight), WEIGHT_ROWS),
        SM80_THREADS,
        *(x, x.stride(0), weight, weight.stride(0), problem, epilogue),
    )
