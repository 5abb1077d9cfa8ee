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
    HALF_TYPES,
    SM75_SHARED_BYTES,
    TENSOR_CORE_SM,
    address,
    hopper_source,
    multiprocessors,
    on_hopper,
    require_rows,
    whole_clusters,
)
from zimage.ops.core.op import require
from zimage.ops.core.operands import Operand
from zimage.ops.core.policy import current_policy
from zimage.ops.core.variants import TYPE_NAMES, Variant
from zimage.ops.matmul.tiles import (
    SLAB_ROWS,
    SLABS,
    STEP_BYTES,
    STRIP,
    STRIPS,
    TILES,
    WEIGHT_ROWS,
    Tile,
    band_rows,
    choose_tile,
    choose_tiling,
    tiles_for,
)

# Below this a product is bound by reading its weights, which cuBLAS spreads over more multiprocessors.
MIN_TOKENS = 512
SM75_THREADS = 256
SM80_SHARED_BYTES = 98 * 1024
SM90_THREADS = 384
SM90_SHARED_BYTES = 227 * 1024
OPERANDS = {**TYPE_NAMES, torch.float8_e4m3fn: "e4m3"}


class Problem(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("out", "token_scales", "row_scales")),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_int) for name in ("tokens", "features", "depth", "band")),
    ]


class Matrix(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("row_bytes", ctypes.c_uint32)]


class GemmSchedule(ctypes.Structure):
    cuda_name = "Schedule"
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("partials", "arrivals")),
        *((name, ctypes.c_int) for name in ("height", "full_rows", "whole_tiles", "splits", "wave", "whole_waves")),
    ]


class Epilogue(ctypes.Structure):
    """A subclass has the name and the fields of a struct in epilogues.cuh."""

    op: str
    gated = False
    normalises = False


@functools.cache
def _source(epilogue: type[Epilogue], operand: torch.dtype, result: torch.dtype, tile: Tile | None) -> Source:
    """Returns the Hopper main loop for this tile or, with no tile, the mma.sync loop."""
    macros: dict[str, Any] = {"EPILOGUE": epilogue.__name__, "ENTRY": epilogue.op}
    macros |= {"OPERAND": OPERANDS[operand], "RESULT": TYPE_NAMES[result], "SLAB_ROWS": SLAB_ROWS, "SLABS": SLABS}
    if tile is None:
        macros |= {"STRIP": STRIP, "STRIPS": STRIPS, "STEP_BYTES": STEP_BYTES, "THREADS": SM75_THREADS}
        macros |= {"SHARED_BYTES": SM80_SHARED_BYTES, "SM75_SHARED_BYTES": SM75_SHARED_BYTES}
        return Source.of(
            "gemm/sm75.cu", Matrix, Problem, GemmSchedule, epilogue, oldest_sm=TENSOR_CORE_SM[operand], **macros
        )
    macros |= {"TOKENS": tile.tokens, "STAGES": tile.stages, "MAX_TOKENS": max(TILES).tokens}
    macros |= {"THREADS": SM90_THREADS, "SHARED_BYTES": SM90_SHARED_BYTES}
    return hopper_source("gemm/sm90.cu", Problem, epilogue, **macros)


def sources(
    epilogue: type[Epilogue], operand: torch.dtype = torch.bfloat16, result: torch.dtype = torch.bfloat16
) -> tuple[Source, ...]:
    return tuple(
        _source(epilogue, operand, result, tile) for tile in (None, *tiles_for(operand.itemsize, epilogue.normalises))
    )


def projection_sources(epilogue: type[Epilogue], ends_branch: bool = False) -> dict[Variant, tuple[Source, ...]]:
    """Returns the variants of the model's products. The last product of a branch can also turn FP16 into BF16."""
    variants: dict[Variant, tuple[Source, ...]] = {Variant(torch.float32): ()}
    for dtype in HALF_TYPES:
        results = dict.fromkeys([dtype, torch.bfloat16] if ends_branch else [dtype])
        for mode, operand in {"": dtype, **CODE_TYPES}.items():
            variants[Variant(dtype, mode)] = tuple(
                each for result in results for each in sources(epilogue, operand, result)
            )
    return variants


def multiply(
    x: Operand,
    weight: Operand,
    epilogue: Epilogue,
    library: Callable[[], Tensor] | None,
    dtype: torch.dtype | None = None,
    scale: float = 1,
) -> Tensor:
    """x: [tokens, depth], weight: [rows, depth]. `library` computes the same with cuBLAS, if that can."""
    require(len(x.shape) == len(weight.shape) == 2 and x.shape[1] == weight.shape[1], "the shapes differ")
    require(not isinstance(scale, Tensor), "the scale is a tensor")
    require(weight.shape[0] % (16 if epilogue.gated else 8) == 0, "the width is not a multiple of 8")
    a, a_scales = _data_and_scales(x)
    b, b_scales = _data_and_scales(weight)
    require_rows(a, a, b)
    (tokens, depth), rows = a.shape, b.shape[0]
    require(card(a.device).sm >= TENSOR_CORE_SM[a.dtype], f"the card has no tensor cores for {a.dtype}")
    require(scale == 1 or a.dtype != torch.bfloat16, "the BF16 kernels take no scale")

    def ours() -> Tensor:
        features = rows // 2 if epilogue.gated else rows
        out = a.new_empty((tokens, features), dtype=dtype or x.dtype)
        problem = Problem(out.data_ptr(), address(a_scales), address(b_scales), scale, tokens, features, depth)
        main_loop = _wgmma if on_hopper(a.device) else _mma_sync
        main_loop(a, b, problem, epilogue, out.dtype)
        return out

    policy = current_policy()
    if not library or a_scales is not None or policy.demand:
        return ours()
    if scale == 1:  # With a scale the library needs more passes, and then loses on small products too.
        require(tokens >= MIN_TOKENS, f"cuBLAS is faster below {MIN_TOKENS} tokens")
    if tokens >= MIN_TOKENS and policy.autotune and not on_hopper(a.device):
        power_of_two = 1 << (tokens.bit_length() - 1)
        shape = f"{epilogue.op}-{OPERANDS[a.dtype]}-{rows}x{depth}-{power_of_two}"
        require(autotune.kernel_wins(a.device, shape, ours, library), "cuBLAS measured faster on this card")
    return ours()


def _data_and_scales(x: Operand) -> tuple[Tensor, Tensor | None]:
    if isinstance(x, Tensor):
        return x, None
    scale = x.scale
    require(x.mode in CODE_TYPES and x.data.dtype == CODE_TYPES[x.mode], "the operands are not of eight bits")
    by_row = scale is not None and scale.shape == (x.shape[0], 1) and scale.is_contiguous()
    require(by_row, "an operand does not have one scale for each row")
    require(scale is not None and (scale.dtype, scale.device) == (torch.float32, x.device), "the scales are not FP32")
    return x.data, scale


def _wgmma(x: Tensor, weight: Tensor, problem: Problem, epilogue: Epilogue, dtype: torch.dtype) -> None:
    tiles = tiles_for(x.itemsize, epilogue.normalises)
    tile = choose_tile(problem.tokens, weight.shape[0], multiprocessors(x.device), tiles)
    if proving := current_policy().proving:
        tile = next((each for each in tiles if _source(type(epilogue), x.dtype, dtype, each) == proving), tile)
    problem.band = band_rows(problem.tokens, problem.depth * x.itemsize, CLUSTER * tile.tokens)
    kernel(_source(type(epilogue), x.dtype, dtype, tile), epilogue.op, x.device, SM90_SHARED_BYTES)(
        whole_clusters(x.device),
        SM90_THREADS,
        tensor_map(x, tile.tokens),
        tensor_map(weight, SLAB_ROWS),
        problem,
        epilogue,
    )


def _matrix(tensor: Tensor) -> Matrix:
    row_bytes = tensor.stride(0) * tensor.itemsize
    require(row_bytes < 1 << 32, "an operand's rows are more than 4 GiB apart")
    return Matrix(tensor.data_ptr(), row_bytes)


def _mma_sync(x: Tensor, weight: Tensor, problem: Problem, epilogue: Epilogue, dtype: torch.dtype) -> None:
    gpu = card(x.device)
    depth_bytes = problem.depth * x.itemsize
    tiling = choose_tiling(problem.tokens, weight.shape[0], depth_bytes, multiprocessors(x.device))
    if gpu.sm < 80:  # SM75 has too few registers for a block to take more than one job.
        tiling = tiling._replace(whole_waves=1)
    full_rows = problem.tokens // tiling.height
    problem.band = band_rows(max(1, full_rows) * tiling.height, depth_bytes, tiling.height)
    partials = arrivals = None
    if split_tiles := tiling.tiles - tiling.whole_tiles:
        partials = x.new_empty((split_tiles, tiling.splits, STRIPS * STRIP, WEIGHT_ROWS), dtype=torch.float32)
        arrivals = x.new_zeros(split_tiles, dtype=torch.int32)
    counts = tiling.height, full_rows, tiling.whole_tiles, tiling.splits, tiling.wave, tiling.whole_waves
    schedule = GemmSchedule(address(partials), address(arrivals), *counts)
    shared_bytes = SM80_SHARED_BYTES if gpu.sm >= 80 else SM75_SHARED_BYTES
    kernel(_source(type(epilogue), x.dtype, dtype, None), epilogue.op, x.device, shared_bytes)(
        tiling.blocks, SM75_THREADS, _matrix(x), _matrix(weight), problem, schedule, epilogue
    )
