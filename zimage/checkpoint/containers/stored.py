"""A tensor in a file: where it lies, how it is packed, and reading its rows."""

import math
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import torch
from torch import Tensor

from zimage import ops
from zimage.errors import CheckpointError
from zimage.files import reading
from zimage.formats import svdquant
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.codec import encode_scaled
from zimage.formats.low_bits import LowBits
from zimage.formats.numbers import to_device
from zimage.formats.tensor import NVFP4_BLOCK, QuantizedTensor, from_blocks
from zimage.model.projections import PackedRows

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
BYTE_TYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I8": torch.int8, "U8": torch.uint8}
SWIZZLED_ROWS = 128


class WeightsFile(NamedTuple):
    path: Path
    version: tuple[int, int]
    """The file's size and modification time when its header was read. The offsets are valid only for this version."""

    @property
    def size(self) -> int:
        return self.version[0]

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def has_changed(self, stream: BinaryIO) -> bool:
        return version_of(os.fstat(stream.fileno())) != self.version


class Container(Protocol):
    """A file, or a tensor in memory that stands for one."""

    @property
    def path(self) -> Any: ...

    def open(self) -> Any: ...

    def has_changed(self, stream: Any) -> bool: ...


def version_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class LowBitLayout:
    """How values of three to six bits are stored.

    With no group scales they are signed nibbles. With no codebook, index i has the level i - 2 ** (bits - 1).
    """

    bits: int
    group_scales: "Stored | None" = None
    codebook: "Stored | None" = None

    @property
    def groups(self) -> int:
        return self.group_scales.shape[1] if self.group_scales else 1

    @property
    def scale_type(self) -> torch.dtype:
        in_bytes = self.group_scales and self.group_scales.dtype not in FLOAT_TYPES
        return torch.float8_e4m3fn if in_bytes else torch.float32


@dataclass(frozen=True)
class SvdQuantLayout:
    """The tensors that Nunchaku stores beside a layer's four-bit values. formats/svdquant.py has their orders."""

    group_scales: "Stored"
    smoothing: "Stored"
    """The four-bit matrix takes the input divided by this."""
    up: "Stored"
    down: "Stored"
    row_factors: "Stored | None"
    factor: "Stored | None"
    bits: int = 4

    @property
    def is_fp4(self) -> bool:
        return self.group_scales.dtype == "F8_E4M3"

    @property
    def groups(self) -> int:
        return self.group_scales.shape[0]

    @property
    def scale_type(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.is_fp4 else torch.bfloat16

    @property
    def rank(self) -> int:
        return self.up.shape[1]


@dataclass(frozen=True)
class Packing:
    mode: str
    """A mode of `QuantizedTensor`."""
    scale: "Stored | None" = None
    tensor_scale: "Stored | None" = None
    column_scale: "Stored | None" = None
    group: int = 1
    """The size of the rotation's groups. 1 means no rotation."""
    weights_only: bool = False
    """The file asks that this layer's activations are not quantised."""
    block: int | None = None
    """For MXFP8, the number of values that share a scale, which is a power of two."""
    low_bits: LowBitLayout | SvdQuantLayout | None = None


@dataclass(frozen=True)
class Stored:
    file: Container
    dtype: str
    """The type is named as the container names it."""
    shape: tuple[int, ...]
    """The shape is that of the values, however they are packed."""
    start: int
    end: int
    packing: Packing | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def span(self, first: int, count: int) -> tuple[int, int]:
        """Returns the file offset and the size in bytes of `count` values, starting at value number `first`."""
        size = self.end - self.start
        return self.start + size * first // self.count, size * count // self.count


class OpenFile:
    """Keeps a file open, so it can still be read after it is deleted or replaced. Writing to it is an error."""

    def __init__(self, file: Container) -> None:
        self.file = file
        with reading(file.path):
            self.stream = file.open()
        self.close = weakref.finalize(self, self.stream.close)
        self.check()

    def check(self) -> None:
        if self.file.has_changed(self.stream):
            raise CheckpointError(f"{self.file.path} has changed since the model was opened; load the model again")

    def read_into(self, target: Any, start: int) -> None:
        with reading(self.file.path):
            self.stream.seek(start)
            if self.stream.readinto(target) != len(target):
                raise OSError("it was cut short while being read")

    def values(self, stored: Stored, first: int = 0, count: int | None = None) -> Tensor:
        """Returns flat values in main memory, in the stored type, or as bytes if that is a block format."""
        start, size = stored.span(first, stored.count if count is None else count)
        raw = torch.empty(size, dtype=torch.uint8, device="cpu")
        # A weight's scales may lie in another shard, or in another tensor in memory.
        file = self if stored.file == self.file else OpenFile(stored.file)
        file.read_into(raw.numpy(), start)
        return raw.view((FLOAT_TYPES | BYTE_TYPES).get(stored.dtype, torch.uint8))

    def packed_rows(self, stored: Stored, raw: Tensor, first_row: int, shape: tuple[int, int]) -> PackedRows:
        """`raw` has the bytes of some rows of a packed tensor. Returns them with their scales, on the same device."""
        packing = stored.packing
        rows, width = shape
        assert packing
        if packing.mode in BLOCK_FORMATS:
            # A tensor that its writer reshaped has blocks that run on from one row to the next.
            whole_blocks = width % BLOCK_FORMATS[packing.mode].values == 0
            return PackedRows(
                from_blocks(raw.view(torch.uint8), packing.mode, shape if whole_blocks else (1, rows * width))
            )
        if isinstance(packing.low_bits, SvdQuantLayout):
            matrix = self._svdquant(packing.low_bits, raw.view(torch.uint8), first_row, shape)
            q = QuantizedTensor("int8", torch.Size(shape), torch.float32, *encode_scaled(matrix.rotated(), "int8", [1]))
            return PackedRows(q, packing.group, low_bits=matrix)
        scales: tuple[Tensor, ...]
        low_bits = None
        if packing.scale and packing.tensor_scale:  # NVFP4
            data = raw.view(torch.uint8).view(rows, width // 2)
            block_scales = self._unswizzled(packing.scale, first_row, rows)[:, : width // NVFP4_BLOCK].contiguous()
            scales = block_scales.view(torch.float8_e4m3fn), self.values(packing.tensor_scale).float().view(())
        elif packing.scale and packing.block:  # MXFP8
            data = raw.view(BYTE_TYPES[stored.dtype]).view(shape)
            exponents = self._unswizzled(packing.scale, first_row, rows)[:, : width // packing.block, None]
            scales = ((exponents.float() - 127).exp2(),)
        else:
            scales = (self._row_scales(packing.scale, first_row, rows).view(-1, 1).expand(rows, 1).contiguous(),)
            if packing.low_bits:
                low_bits = self._low_bits(packing.low_bits, raw.view(torch.uint8).view(rows, -1), first_row)
                data = ops.unpack_low_bits(*low_bits, raw.new_empty(shape, dtype=torch.int8))
            else:
                data = raw.view(BYTE_TYPES[stored.dtype]).view(shape)
        scales = tuple(to_device(each, raw.device) for each in scales)
        q = QuantizedTensor(packing.mode, torch.Size(shape), torch.float32, data, *scales)
        columns = self.values(packing.column_scale).float().to(raw.device) if packing.column_scale else None
        return PackedRows(q, packing.group, columns, low_bits)

    def _low_bits(self, layout: LowBitLayout, data: Tensor, first_row: int) -> LowBits:
        levels = torch.arange(2**layout.bits, dtype=torch.float32, device="cpu") - 2 ** (layout.bits - 1)
        if layout.group_scales is None:  # In two's complement, nibbles 8 to 15 are the negative levels.
            return LowBits(data, levels.roll(8).to(data.device), data.new_ones((len(data), 1), dtype=torch.float32))
        scales = self.values(layout.group_scales, first_row * layout.groups, len(data) * layout.groups)
        scales = scales.float() if layout.scale_type == torch.float32 else scales.view(layout.scale_type)
        levels = self.values(layout.codebook).float() if layout.codebook else levels
        return LowBits(data, levels.to(data.device), to_device(scales.view(len(data), -1), data.device))

    def _svdquant(
        self, layout: SvdQuantLayout, data: Tensor, first_row: int, shape: tuple[int, int]
    ) -> svdquant.SvdQuant:
        (rows, width), device = shape, data.device
        assert first_row % svdquant.TILE == rows % svdquant.TILE == 0, "only whole tiles can be read"

        def of_rows(stored: Stored, per_row: int) -> Tensor:
            return to_device(self.values(stored, first_row * per_row, rows * per_row), device)

        def whole(stored: Stored) -> Tensor:
            return self.values(stored).float().to(device)

        if layout.is_fp4:
            group_scales = svdquant.ordered_fp8_scales(of_rows(layout.group_scales, layout.groups), rows)
        else:
            group_scales = svdquant.ordered_scales(of_rows(layout.group_scales, layout.groups), rows).bfloat16()
        row_factors = data.new_ones((rows, 1), dtype=torch.float32)
        if layout.row_factors:
            row_factors *= svdquant.ordered_scales(of_rows(layout.row_factors, 1), rows)
        if layout.factor:
            row_factors *= whole(layout.factor)
        up = svdquant.ordered_up(of_rows(layout.up, layout.rank), rows)
        return svdquant.SvdQuant(
            svdquant.ordered_data(data, rows),
            row_factors.new_tensor(svdquant.FP4_LEVELS if layout.is_fp4 else svdquant.INT4_LEVELS),
            group_scales,
            row_factors,
            1 / svdquant.ordered_scales(whole(layout.smoothing), width).flatten(),
            *svdquant.in_fp16(up, svdquant.ordered_down(whole(layout.down), width)),
        )

    def _row_scales(self, scale: Stored | None, first_row: int, rows: int) -> Tensor:
        if scale is None:
            return torch.ones(1, dtype=torch.float32, device="cpu")
        return (self.values(scale) if scale.count == 1 else self.values(scale, first_row, rows)).float()

    def _unswizzled(self, scale: Stored, first_row: int, rows: int) -> Tensor:
        """Returns NVFP4's or MXFP8's scales row by row. They are stored for cuBLAS, in tiles of 128 rows by 4 blocks.

        Within a tile, the scale of row r and block b is byte (r % 32) * 16 + (r // 32) * 4 + b.
        """
        skipped = first_row % SWIZZLED_ROWS
        columns = scale.shape[1]
        tiled_rows = skipped + rows + -(skipped + rows) % SWIZZLED_ROWS
        tiles = self.values(scale, (first_row - skipped) * columns, tiled_rows * columns).view(torch.uint8)
        return tiles.view(-1, columns // 4, 32, 4, 4).transpose(1, 3).reshape(-1, columns)[skipped : skipped + rows]


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return rows + -rows % SWIZZLED_ROWS, blocks + -blocks % 4


def swizzled(scale: Tensor) -> Tensor:
    """Returns the scales in cuBLAS's tiles. It is the inverse of `OpenFile._unswizzled`."""
    rows, columns = scale.shape
    padded = torch.nn.functional.pad(scale.view(torch.uint8), (0, -columns % 4, 0, -rows % SWIZZLED_ROWS))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).reshape(padded.shape).view(scale.dtype)


def dense_rows(rows: PackedRows | Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if isinstance(rows, Tensor):
        return rows.to(dtype).view(shape)
    return rows.expand(torch.empty(rows.rows.shape, dtype=dtype, device=rows.rows.device)).view(shape)
