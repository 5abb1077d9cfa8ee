"""A matrix product in any of the tensor cores' types, on the main loops of the model's projections."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.cuda.card import card, is_nvidia
from zimage.errors import InputError
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import TENSOR_CORE_SM, has_aligned_rows
from zimage.ops.core.op import Op, require
from zimage.ops.core.operands import needs_gradient
from zimage.ops.core.variants import TYPE_NAMES, TYPES, Variant
from zimage.ops.matmul import main_loops
from zimage.ops.matmul.linear import Plain, product_cost

# The types of result that each type of operand can give. The first is the default.
RESULTS = {
    torch.float32: (torch.float32,),
    torch.float16: (torch.float16, torch.float32),
    torch.bfloat16: (torch.bfloat16, torch.float32),
    torch.int8: (torch.int32,),
    torch.uint8: (torch.int32,),
}
# Past these depths, a sum of the largest products would not fit in 32 bits.
DEEPEST = {torch.int8: (2**31 - 1) // 128**2, torch.uint8: (2**31 - 1) // 255**2}


def _result_type(x: Tensor, weight: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """Checks the arguments, and returns the result's type."""
    if x.dtype != weight.dtype or x.dtype not in RESULTS or dtype not in (None, *RESULTS[x.dtype]):
        known = ", ".join(f"{TYPE_NAMES[a]} to {TYPE_NAMES[b]}" for a, results in RESULTS.items() for b in results)
        raise InputError(f"there is no product of {x.dtype} and {weight.dtype} to {dtype or 'any type'}; try {known}")
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise InputError(
            f"x is {list(x.shape)} and weight is {list(weight.shape)}, but they must be [..., depth] and "
            "[features, depth]; for a @ b, give a and b.T"
        )
    if x.dtype in DEEPEST and x.shape[-1] > DEEPEST[x.dtype]:
        raise InputError(f"a depth of {x.shape[-1]} could overflow int32; split it into parts of {DEEPEST[x.dtype]}")
    return dtype or RESULTS[x.dtype][0]


def reference(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """x: [..., depth] times weight: [features, depth] transposed, with FP32 sums or exact integer ones."""
    dtype = _result_type(x, weight, dtype)
    if dtype != torch.int32:
        widens = dtype != x.dtype and x.numel() > 0 and not needs_gradient(x, weight)
        if widens and is_nvidia(x.device) and card(x.device).sm >= TENSOR_CORE_SM[x.dtype]:
            # Tensor cores truncate their FP32 sums, by about 1e-9 of the result a term. cuBLAS does so as we do.
            return torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out_dtype=dtype).view(*x.shape[:-1], len(weight))
        return F.linear(x.to(dtype), weight.to(dtype))
    # FP32 sums 256 products of bytes exactly, and every device has a fast FP32 product.
    total = x.new_zeros((*x.shape[:-1], len(weight)), dtype=dtype)
    for start in range(0, x.shape[-1], 256):
        total += F.linear(x[..., start : start + 256].float(), weight[:, start : start + 256].float()).int()
    return total


def _padded(matrix: Tensor, rows: int) -> Tensor:
    """Pads the matrix with zeros until its rows are aligned, and their number is a multiple of `rows`."""
    if has_aligned_rows(matrix) and len(matrix) % rows == 0:
        return matrix
    count, depth = matrix.shape
    padded = matrix.new_zeros((count + -count % rows, depth + -depth % max(8, 16 // matrix.itemsize)))
    padded[:count, :depth] = matrix
    return padded


def launch(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    dtype = _result_type(x, weight, dtype)
    shape = (*x.shape[:-1], len(weight))
    require(x.device == weight.device, "the operands' devices differ")
    if not x.numel() or not weight.numel():
        return x.new_zeros(shape, dtype=dtype)
    rows, padded = _padded(x.reshape(-1, x.shape[-1]), 1), _padded(weight, 8)
    library = (lambda: F.linear(rows, padded)) if dtype == x.dtype else None
    return main_loops.multiply(rows, padded, Plain(), library, dtype)[:, : len(weight)].contiguous().view(shape)


def _in_torch(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == torch.float64 or x.dtype == dtype:
        return x @ weight.T
    if x.dtype == torch.uint8:
        raise NotImplementedError
    return torch._int_mm(x, weight.T) if x.dtype == torch.int8 else torch.mm(x, weight.T, out_dtype=dtype)


def _operand(make: OperandMaker, *shape: int) -> Tensor:
    return make.noise(*shape) if make.dtype.is_floating_point else make.integers(*shape, dtype=make.dtype)


def _case(name: str, shape: tuple[int, ...], features: int, large: bool = False) -> Case:
    return Case(
        name, lambda make: (_operand(make, *shape), _operand(make, features, shape[-1]), TYPES[make.other]), large
    )


def _extremes(make: OperandMaker) -> tuple[object, ...]:
    x = torch.full((8, DEEPEST[make.dtype]), 255 if make.dtype == torch.uint8 else -128, device=make.device)
    return x.to(make.dtype), x.to(make.dtype), torch.int32


def _past_2_to_the_31(make: OperandMaker) -> tuple[object, ...]:
    return _operand(make, 65_600, 16), _operand(make, 32_776, 16), torch.int32


gemm = Op(
    "gemm",
    "x @ weight.T, in `dtype`",
    reference,
    launch,
    {
        Variant(dtype, TYPE_NAMES[result]): () if dtype == torch.float32 else main_loops.sources(Plain, dtype, result)
        for dtype, results in RESULTS.items()
        for result in results
    },
    (
        _case("past every edge", (353, 720), 528),
        _case("odd sizes, more axes", (3, 5, 37), 21),
        _case("a vector", (16,), 8),
        _case("several waves of shallow tiles", (2100, 32), 2304),
        _case("no rows", (0, 16), 8),
        _case("no depth", (3, 0), 8),
        Case("views", lambda make: (_operand(make, 130, 480)[:, 16:-16], _operand(make, 448, 40).T, TYPES[make.other])),
        Case("the largest sums", _extremes, only=lambda variant: variant.dtype in DEEPEST),
        _case("4096 cubed", (4096, 4096), 4096, large=True),
        _case("qkv at 1024x1024", (4128, 3840), 11_520, large=True),
        Case("past 2^31", _past_2_to_the_31, huge=True, only=lambda variant: variant.dtype == torch.int8),
    ),
    _in_torch,
    cost=product_cost,
)
