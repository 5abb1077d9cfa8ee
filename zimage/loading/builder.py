"""Gives a network its weights: chooses each projection's format, lays it out, and has it filled."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader, Take
from zimage.checkpoint.stored import BYTE_TYPES, Stored, dense_rows
from zimage.checkpoint.table import StoredTable
from zimage.errors import InputError
from zimage.formats.blocks import FORMATS
from zimage.formats.rotation import GROUPS, largest_group
from zimage.formats.tensor import CODE_TYPES, NVFP4_BLOCK, QuantizedTensor, bytes_shape
from zimage.loading.memory import Memory
from zimage.model.weights import Provider, Table, Weights
from zimage.ops import activation_dtype
from zimage.quant import quantize_tensor
from zimage.quant.matrices import Compressed, Dense, EightBit, Matrix, Piece

RANDOM_TABLE_ROWS = 1009
Build = Callable[[Provider], Any]


@dataclass(frozen=True)
class Builder:
    part: Part
    quant: str | None
    memory: Memory
    reader: Reader | None = None
    """With none, the tensors are only laid out."""
    place: Callable[["Builder", str, Build], Any] = lambda builder, _, build: build(builder)
    """Makes a layer, here or elsewhere."""

    def network(self, dtype: torch.dtype) -> Any:
        return self.part.kind.network(self.part.config, Weights(self, self.memory.device, dtype))

    def layer(self, name: str, build: Build) -> Any:
        return self.place(self, name, build)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self.memory.take(shape, dtype)
        if self.reader and self.part.stored is not None:
            self.reader.read(self.part.stored[name], tensor)
        elif self.reader:
            tensor.copy_(_random(name, shape, self.reader.device))
        return tensor

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Table:
        if not self.reader:
            return torch.tensor
        if self.part.stored is not None:
            return StoredTable(self.part.stored[name][0], dtype)
        few = _random(name, (RANDOM_TABLE_ROWS, *shape[1:]), torch.device("cpu")).to(dtype)
        return lambda ids: few[[index % len(few) for index in ids]]

    def projection(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Matrix:
        parts, depth = [] if self.part.stored is None else self.part.stored[name], shape[1]
        stored_as = _eight_bits_as_stored(parts, self.quant)
        if stored_as or self.quant in CODE_TYPES:
            mode, group = stored_as or (str(self.quant), largest_group(depth))
            matrix = EightBit(self._layout(mode, shape, activation_dtype(dtype), CODE_TYPES[mode]), group)
            self._fill(name, matrix.weight, dtype, None if stored_as else matrix.quantized)
            return matrix
        if (mode := self.quant or "") in FORMATS:
            if depth % FORMATS[mode].values:
                raise InputError(f"{name} has rows of {depth}, which are no whole blocks of {mode}; try int8")
            blocks, as_stored = self._layout(mode, shape, dtype), {part.dtype.lower() for part in parts} == {mode}
            self._fill(name, blocks, dtype, None if as_stored else lambda rows: quantize_tensor(rows, mode))
            return Compressed((Piece(blocks),), dtype)
        if any(_stays_packed(part) for part in parts):
            return Compressed(tuple(self._piece(part, depth, dtype) for part in parts), dtype)
        return Dense(self.tensor(name, shape, dtype))

    def _layout(
        self, mode: str, shape: tuple[int, ...], dtype: torch.dtype, codes: torch.dtype = torch.uint8
    ) -> QuantizedTensor:
        take, (rows, depth) = self.memory.take, shape
        if mode in FORMATS:
            tensors = [take(bytes_shape(shape, mode), codes)]
        elif mode == "nvfp4":
            scales = take((rows, depth // NVFP4_BLOCK), torch.float8_e4m3fn), take((), torch.float32)
            tensors = [take((rows, depth // 2), codes), *scales]
        else:
            tensors = [take(shape, codes), take((rows, 1), torch.float32)]
        return QuantizedTensor(mode, torch.Size(shape), dtype, *tensors)

    def _fill(
        self, name: str, q: QuantizedTensor, dtype: torch.dtype, quantize: Callable[[Tensor], QuantizedTensor] | None
    ) -> None:
        """With the parts one after another: as stored, or through `quantize`, a run of rows at a time."""
        if not self.reader:
            return
        if self.part.stored is None:
            _taker(q, 0, dtype, quantize)(slice(0, q.shape[0]), _random(name, q.shape, self.reader.device))
            return
        first = 0
        for part in self.part.stored[name]:
            self.reader.each_run(part, q.shape[1], _taker(q, first, dtype, quantize))
            first += part.count // q.shape[1]

    def _piece(self, part: Stored, depth: int, dtype: torch.dtype) -> Piece | Tensor:
        shape, packing = (part.count // depth, depth), part.packing
        if not packing or not _stays_packed(part):
            dense = self.memory.take(shape, dtype)
            return self.reader.read([part], dense) if self.reader else dense
        q = self._layout(packing.mode, shape, dtype, BYTE_TYPES.get(part.dtype, torch.uint8))
        columns = self.memory.take((depth,), torch.float32) if packing.column_scale else None
        if self.reader:
            self.reader.each_run(part, depth, _taker(q, 0, dtype, None))
            if columns is not None and packing.column_scale:
                self.reader.read([packing.column_scale], columns)
        return Piece(q, packing.group, columns)

    def into(self, memory: Memory, reader: Reader | None) -> "Builder":
        return replace(self, memory=memory, reader=reader)


def _stays_packed(part: Stored) -> bool:
    mode = part.packing.mode if part.packing else None
    return mode is not None and (mode not in FORMATS or part.shape[-1] % FORMATS[mode].values == 0)


def _eight_bits_as_stored(parts: list[Stored], quant: str | None) -> tuple[str, int] | None:
    """Rotated INT8 is made for eight-bit products. FP8 takes them when they are asked for."""
    kinds = {
        (part.dtype, part.packing.mode, part.packing.group)
        if part.packing and not part.packing.column_scale and (quant or not part.packing.weights_only)
        else ("", "", 0)
        for part in parts
    }
    if len(kinds) != 1:
        return None
    dtype, mode, group = kinds.pop()
    suits = group in GROUPS[:-1] and quant in (None, "int8") if dtype == "I8" else (dtype, quant) == ("F8_E4M3", "fp8")
    return (mode, group) if suits and group in GROUPS else None


def _taker(
    q: QuantizedTensor, first: int, dtype: torch.dtype, quantize: Callable[[Tensor], QuantizedTensor] | None
) -> Take:
    def take(rows: slice, run: Piece | Tensor) -> None:
        if quantize:
            ready = quantize(dense_rows(run, (rows.stop - rows.start, q.shape[1]), dtype))
        else:
            assert isinstance(run, Piece)
            ready = run.rows
        for whole, some in zip(q.tensors.values(), ready.tensors.values(), strict=True):
            (whole[first + rows.start : first + rows.stop] if whole.ndim else whole).copy_(some)

    return take


def _random(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Values that keep activations near 1, the same in every type. Zeros would run faster than real weights do."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    mean = float("norm" in name and not name.endswith("bias"))
    deviation = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, deviation, generator=generator)
