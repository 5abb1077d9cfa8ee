"""The forms that a projection's weight can have: dense, eight-bit, compressed, or of three to six bits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zimage import ops
from zimage.formats.low_bits import LowBits
from zimage.formats.rotation import rotate
from zimage.formats.svdquant import SvdQuant
from zimage.formats.tensor import QuantizedTensor
from zimage.model.precision import Precision
from zimage.ops.core.operands import Operand


class Projection:
    def operands(self, x: Operand) -> tuple[Operand, Operand]:
        """Returns x and the weight, in the forms that a GEMM op takes as its first two arguments."""
        raise NotImplementedError

    def norm(
        self, x: Tensor, scale: Tensor, eps: float, branch: Tensor | None, gate: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Operand]:
        """Runs `ops.rms_affine`, and returns the sum and the norm, the latter in the form that `operands` takes."""
        return ops.rms_affine(x, scale, eps, branch, gate, dtype=dtype)


@dataclass(frozen=True)
class Dense(Projection):
    weight: Tensor

    def operands(self, x: Operand) -> tuple[Operand, Operand]:
        return x, self.weight


def _eight_bit_norm(
    x: Tensor,
    scale: Tensor,
    eps: float,
    branch: Tensor | None,
    gate: Tensor | None,
    mode: str,
    group: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Operand]:
    x, *y = ops.rms_affine_8bit(x, scale, eps, branch, gate, mode, group, dtype)
    return x, QuantizedTensor(mode, x.shape, dtype, *y)


@dataclass(frozen=True)
class EightBit(Projection):
    """The input is quantised to eight bits too. Its rows get the same rotation as the weight's, and the two cancel."""

    weight: QuantizedTensor
    group: int

    def operands(self, x: Operand) -> tuple[Operand, Operand]:
        if isinstance(x, Tensor):
            x = self.quantized(x)
        return x, self.weight

    def quantized(self, x: Tensor) -> QuantizedTensor:
        mode = self.weight.mode
        return QuantizedTensor(mode, x.shape, x.dtype, *ops.rotate_quantize(x, mode, self.group))

    def norm(
        self, x: Tensor, scale: Tensor, eps: float, branch: Tensor | None, gate: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Operand]:
        return _eight_bit_norm(x, scale, eps, branch, gate, self.weight.mode, self.group, dtype)


@dataclass(frozen=True)
class PackedRows:
    """Rows of a weight as a file stores them: `rotate(rows, group) * column_scale`."""

    rows: QuantizedTensor
    group: int = 1
    column_scale: Tensor | None = None
    low_bits: LowBits | SvdQuant | None = None
    """If `rows` was unpacked to INT8 from three to six bits, this is its packed form."""

    def expand(self, out: Tensor) -> Tensor:
        if self.group == 1 and self.column_scale is None:
            ops.cpy(self.rows, out)
            return out
        weight = out.new_empty(out.shape, dtype=torch.float32)
        ops.cpy(self.rows, weight)
        weight = rotate(weight, self.group)
        return out.copy_(weight if self.column_scale is None else weight.mul_(self.column_scale))


@dataclass(frozen=True)
class Compressed(Projection):
    """A weight that is expanded to floats for each product. Its pieces, such as q, k and v, may differ in format."""

    pieces: tuple[PackedRows | Tensor, ...]
    dtype: torch.dtype
    add_loras: Callable[[Tensor], None]
    """Changes the expanded weight in place."""

    def operands(self, x: Operand) -> tuple[Operand, Operand]:
        shapes = [piece.shape if isinstance(piece, Tensor) else piece.rows.shape for piece in self.pieces]
        heights = [shape[0] for shape in shapes]
        weight = torch.empty(sum(heights), shapes[0][1], dtype=self.dtype, device=x.device)
        for piece, rows in zip(self.pieces, weight.split(heights), strict=True):
            if isinstance(piece, Tensor):
                ops.cpy(piece, rows)
            else:
                piece.expand(rows)
        self.add_loras(weight)
        return x, weight


@dataclass(frozen=True)
class LowBit(Projection):
    """Values of three to six bits, unpacked to rotated INT8 for each product. With a LoRA it expands to floats."""

    pieces: tuple[LowBits | SvdQuant, ...]
    row_scales: Tensor
    depth: int
    group: int
    precision: Precision
    add_loras: Callable[[Tensor], None]
    has_loras: Callable[[], bool]

    def operands(self, x: Operand) -> tuple[Operand, Operand]:
        codes = self.row_scales.new_empty((len(self.row_scales), self.depth), dtype=torch.int8)
        heights = [len(piece.data) for piece in self.pieces]
        for piece, rows, scales in zip(self.pieces, codes.split(heights), self.row_scales.split(heights), strict=True):
            if isinstance(piece, SvdQuant):
                ops.unpack_svdquant(*piece, QuantizedTensor("int8", rows.shape, torch.float32, rows, scales))
            else:
                ops.unpack_low_bits(*piece, rows)
        weight = QuantizedTensor("int8", codes.shape, self.precision.inner, codes, self.row_scales)
        if self.has_loras():
            return Compressed((PackedRows(weight, self.group),), self.precision.weights, self.add_loras).operands(x)
        return EightBit(weight, self.group).operands(x)

    def norm(
        self, x: Tensor, scale: Tensor, eps: float, branch: Tensor | None, gate: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Operand]:
        if self.has_loras():
            return super().norm(x, scale, eps, branch, gate, dtype)
        return _eight_bit_norm(x, scale, eps, branch, gate, "int8", self.group, dtype)
