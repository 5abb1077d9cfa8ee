"""A projection with no bias."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zimage.cuda.card import emulates_tensor_cores, has_int8_library
from zimage.errors import InputError
from zimage.formats.codec import encode
from zimage.formats.tensor import QuantizedTensor
from zimage.ops.core.cases import Case, OperandMaker, has_fp32_range
from zimage.ops.core.launching import HALF_TYPES
from zimage.ops.core.op import Cost, Op, require
from zimage.ops.core.operands import Operand
from zimage.ops.matmul import main_loops


class Plain(main_loops.Epilogue):
    _fields_ = []
    op = "linear"


def _codes(x: Operand) -> tuple[Tensor, Tensor]:
    if isinstance(x, Tensor) or x.scale is None or x.scale.shape != (x.shape[0], 1) or x.data.shape != x.shape:
        raise InputError("both operands must be int8 or fp8 matrices with one scale a row; otherwise dequantise them")
    return x.data, x.scale


def _has_integer_product(a: Tensor, b: Tensor) -> bool:
    """Without VNNI, a CPU's product of integers is over twenty times slower than its FP32 one."""
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        return False
    if a.is_cuda:
        return len(a) > 16 and a.shape[1] % 8 == len(b) % 8 == 0 and has_int8_library(a.device)
    return a.is_cpu and bool(torch.cpu._is_vnni_supported())


def _product_of_codes(a: Tensor, b: Tensor) -> Tensor:
    """Returns the sums in FP32, by the quickest product that the device has."""
    only_fp32_is_fast = emulates_tensor_cores(a.device)
    if _has_integer_product(a, b) and not only_fp32_is_fast:
        return torch._int_mm(a, b.T).float()
    if a.is_cpu or only_fp32_is_fast:
        return F.linear(a.float(), b.float())
    # FP16 holds every code exactly, and after these shifts no sum can leave its range.
    shift = 2.0 ** (-7 if a.dtype == torch.int8 else -9)
    return F.linear(a.half().mul_(shift), b.half().mul_(shift)).float().div_(shift**2)


def reference(x: Operand, weight: Operand, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
    """Returns `scale * x @ weight.T`, with FP32 sums. x: [tokens, depth]. weight: [features, depth].

    The result is in `dtype`, or else the type of x. Both operands may be eight-bit, with one scale a row.
    """
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise InputError(
            f"x is {list(x.shape)} and the weight {list(weight.shape)}, but they must be [tokens, depth] and "
            "[features, depth]"
        )
    if scale is None or (isinstance(scale, Tensor) and scale.numel() != 1):
        given = list(scale.shape) if isinstance(scale, Tensor) else None
        raise InputError(f"the third argument is a scale, so one number and not {given}; add any bias with ops.add")
    dtype = dtype or x.dtype
    if isinstance(x, QuantizedTensor) or isinstance(weight, QuantizedTensor):
        a, a_scales = _codes(x)
        b, b_scales = _codes(weight)
        return _product_of_codes(a, b).mul_(a_scales).mul_(scale * b_scales.T).to(dtype)
    if emulates_tensor_cores(x.device):
        return F.linear(x.float(), weight.float()).mul_(scale).to(dtype)
    if x.dtype == weight.dtype == dtype and scale == 1:
        return F.linear(x, weight)
    # Each row of x is scaled to length 1. No product then exceeds the length of a weight's row, so none overflows FP16.
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).clamp_min(1e-20)
    unit = torch.div(x, length, out=torch.empty_like(x, dtype=weight.dtype))
    product = F.linear(unit, weight)
    return torch.mul(product, scale * length, out=torch.empty_like(product, dtype=dtype))


def launch(x: Operand, weight: Operand, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
    require(scale is not None, "the scale is None")
    require(dtype in (None, *HALF_TYPES), f"there is no kernel for a result of {dtype}")
    return main_loops.multiply(x, weight, Plain(), lambda: reference(x, weight, scale, dtype), dtype, scale)


def product_cost(_: object, x: Operand, weight: Operand, *__: object) -> Cost:
    return Cost(flop=2 * x.shape.numel() * weight.shape[0])


def product_operands(
    make: OperandMaker, tokens: int, depth: int, rows: int, size: float = 1, strided: bool = False
) -> tuple[Operand, ...]:
    if not make.other:
        return make.rows(tokens, depth, size=size, strided=strided), make.weight(rows, depth)
    depth += -depth % 16
    dense = make.rows(tokens, depth, size=size), make.weight(rows, depth) * make.factors(rows, 1)
    return tuple(QuantizedTensor(make.other, x.shape, make.dtype, *encode(x, make.other)) for x in dense)


def product_case(name: str, tokens: int, depth: int, rows: int, size: float = 1, strided: bool = False) -> Case:
    def arguments(make: OperandMaker) -> tuple[object, ...]:
        return product_operands(make, tokens, depth, rows, size, strided)

    return Case(name, arguments, large=tokens * depth * rows > 1 << 32, only=lambda v: size < 1e3 or has_fp32_range(v))


AWKWARD_PRODUCTS = (
    product_case("one token", 1, 8, 16),
    product_case("past every edge", 353, 712, 528),
    product_case("strided", 130, 448, 256, strided=True),
    product_case("beyond FP16", 40, 128, 144, size=1e5),
    product_case("several waves of shallow tiles", 2500, 72, 4400),
)


def fp16_case(name: str, arguments: Callable[[OperandMaker], tuple[object, ...]]) -> Case:
    """Returns a case whose products pass FP16's range, and need their scale."""
    return Case(name, arguments, only=lambda variant: variant.dtype == torch.float16)


def _in_torch(x: Tensor, weight: Tensor, scale: float = 1, *_: object) -> Tensor:
    return F.linear(x, weight) if scale == 1 else scale * F.linear(x, weight)


linear = Op(
    "linear",
    "the model's out and down projections",
    reference,
    launch,
    main_loops.projection_sources(Plain, ends_branch=True),
    cases=(
        product_case("out at 512x512", 1056, 3840, 3840),
        product_case("down at 1024x1024", 4128, 10240, 3840),
        *AWKWARD_PRODUCTS,
        fp16_case(
            "from FP16 to BF16", lambda make: (*product_operands(make, 40, 128, 144, 500), 256.0, torch.bfloat16)
        ),
        fp16_case(
            "to BF16, past every edge", lambda make: (*product_operands(make, 353, 712, 528), 256.0, torch.bfloat16)
        ),
    ),
    in_torch=_in_torch,
    cost=product_cost,
)
