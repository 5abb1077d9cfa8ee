"""Gives a network its weights: chooses each projection's format, lays it out, and has it filled."""

import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from zimage import ops
from zimage.checkpoint.containers.stored import BYTE_TYPES, Stored, dense_rows
from zimage.checkpoint.part import Part
from zimage.checkpoint.reader import Reader
from zimage.checkpoint.table import StoredTable
from zimage.errors import InputError
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.numbers import as_copyable
from zimage.formats.rotation import GROUPS, group_for
from zimage.formats.tensor import CODE_TYPES, NVFP4_BLOCK, QuantizedTensor, bytes_shape
from zimage.loading.low_bits import low_bit_matrix
from zimage.loading.memory import Memory
from zimage.loading.merging import Merger, Refill, Refills
from zimage.model.precision import Precision
from zimage.model.projections import Compressed, Dense, EightBit, LowBit, PackedRows, Projection
from zimage.model.weights import Provider, RowLookup, Weights
from zimage.quant import quantize_tensor

RANDOM_TABLE_ROWS = 1009
Write = Callable[[int, PackedRows | Tensor], None]
Build = Callable[[Provider], Any]


@dataclass(frozen=True)
class Builder:
    part: Part
    quant: str | None
    memory: Memory
    reader: Reader | None = None
    """With no reader, the tensors are only laid out."""
    place: Callable[["Builder", str, Build], Any] = lambda builder, _, build: build(builder)
    """Makes a layer, here or elsewhere."""
    merger: Merger = field(default_factory=Merger)
    refills: Refills | None = None
    """Takes a refill for each weight, which keeps that weight's memory alive."""

    def network(self, precision: Precision) -> Any:
        return self.part.kind.network(self.part.config, Weights(self, self.memory.device, precision))

    def layer(self, name: str, build: Build) -> Any:
        return self.place(self, name, build)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self.memory.take(shape, dtype)
        self._keep_filled(name, dtype, Builder._fill, tensor)
        return tensor

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> RowLookup:
        if not self.reader:
            return torch.tensor
        if self.part.stored is not None:
            return StoredTable(self.part.stored[name][0], dtype)
        few = _random(name, (RANDOM_TABLE_ROWS, *shape[1:]), torch.device("cpu")).to(dtype)
        return lambda ids: few[[index % len(few) for index in ids]]

    def projection(self, name: str, shape: tuple[int, ...], precision: Precision) -> Projection:
        dtype = precision.weights
        parts = [] if self.part.stored is None else self.part.stored[name]
        depth = shape[1]
        stored_as = _eight_bits_as_stored(parts, self.quant)
        amend = functools.partial(self.merger.add_to_expanded, name)
        if stored_as and all(part.packing and part.packing.low_bits for part in parts):
            scales = self.memory.take((shape[0], 1), torch.float32)
            own_scales = scales.split([part.shape[0] for part in parts])
            pieces = tuple(
                low_bit_matrix(part, own, self.memory, self.reader) for part, own in zip(parts, own_scales, strict=True)
            )
            is_amended = functools.partial(self.merger.changes, name)
            return LowBit(pieces, scales, depth, stored_as[1], precision, amend, is_amended)
        if stored_as or self.quant in CODE_TYPES:
            mode, group = stored_as or (str(self.quant), group_for(str(self.quant), depth))
            matrix = EightBit(self._layout(mode, shape, precision.inner, CODE_TYPES[mode]), group)
            self._keep_filled(name, dtype, Builder._fill_eight_bits, matrix, bool(stored_as), dtype)
            return matrix
        if (mode := self.quant or "") in BLOCK_FORMATS:
            if depth % BLOCK_FORMATS[mode].values:
                raise InputError(f"{name} has rows of {depth}, which are no whole blocks of {mode}; try int8")
            blocks = self._layout(mode, shape, dtype)
            if self.reader:
                self._each_run(self.reader, name, shape, functools.partial(_write_blocks, blocks))
            return Compressed((PackedRows(blocks),), dtype, amend)
        if any(_stays_packed(part) for part in parts):
            return Compressed(tuple(self._piece(part, depth, dtype) for part in parts), dtype, amend)
        return Dense(self.tensor(name, shape, dtype))

    def _keep_filled(self, name: str, dtype: torch.dtype, fill: Callable[..., None], *arguments: object) -> None:
        # A refill that held the refills would be a cycle, and keep a dropped model until the collector ran.
        refill = functools.partial(fill, replace(self, refills=None), name, *arguments)
        if self.reader:
            refill(self.reader)
        if self.refills is not None:
            self.refills[name] = Refill(refill, dtype)

    def _fill(self, name: str, tensor: Tensor, reader: Reader) -> None:
        def write(first: int, run: PackedRows | Tensor) -> None:
            rows = tensor.view(len(tensor), -1)[first : first + _height(run, tensor[0].numel())]
            rows.copy_(self.merger.merged(name, dense_rows(run, rows.shape, tensor.dtype), first))

        if self.part.stored is None or self.merger.changes(name):
            self._each_run(reader, name, tensor.shape, write)
        else:
            reader.read(self.part.stored[name], tensor)

    def _fill_eight_bits(
        self, name: str, matrix: EightBit, as_stored: bool, dtype: torch.dtype, reader: Reader
    ) -> None:
        write = functools.partial(self._write_eight_bits, name, matrix, as_stored, dtype)
        self._each_run(reader, name, matrix.weight.shape, write)

    def _each_run(self, reader: Reader, name: str, shape: tuple[int, ...], write: Write) -> None:
        if self.part.stored is None:
            write(0, _random(name, shape, reader.device))
            return
        first = 0
        width = math.prod(shape[1:])
        for part in self.part.stored[name]:
            reader.each_run(part, width, lambda rows, run, first=first: write(first + rows.start, run))  # type: ignore[misc]
            first += part.count // width

    def _write_eight_bits(
        self, name: str, matrix: EightBit, as_stored: bool, dtype: torch.dtype, first: int, run: PackedRows | Tensor
    ) -> None:
        depth = matrix.weight.shape[1]
        shape = _height(run, depth), depth
        if not (as_stored and isinstance(run, PackedRows)):
            q = matrix.quantized(self.merger.merged(name, dense_rows(run, shape, dtype), first))
        elif not self.merger.changes(name):
            q = run.rows
        else:
            change = self.merger.change(name, lambda: dense_rows(run, shape, torch.float32), shape, first, dtype)
            change = change if matrix.group == 1 else self.merger.rotated(change, matrix.group)
            codes, scales = ops.add_dithered(change, run.rows.data, run.rows.scale, first)
            q = replace(run.rows, data=codes, scale=scales)
        _write(matrix.weight, first, q)

    def _layout(
        self,
        mode: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        codes: torch.dtype = torch.uint8,
        block: int | None = None,
    ) -> QuantizedTensor:
        take, (rows, depth) = self.memory.take, shape
        if mode in BLOCK_FORMATS:
            tensors = [take(bytes_shape(shape, mode), codes)]
        elif mode == "nvfp4":
            scales = take((rows, depth // NVFP4_BLOCK), torch.float8_e4m3fn), take((), torch.float32)
            tensors = [take((rows, depth // 2), codes), *scales]
        else:
            tensors = [take(shape, codes), take((rows, depth // block, 1) if block else (rows, 1), torch.float32)]
        return QuantizedTensor(mode, torch.Size(shape), dtype, *tensors)

    def _piece(self, part: Stored, depth: int, dtype: torch.dtype) -> PackedRows | Tensor:
        shape = (part.count // depth, depth)
        packing = part.packing
        if not packing or not _stays_packed(part):
            dense = self.memory.take(shape, dtype)
            return self.reader.read([part], dense) if self.reader else dense
        q = self._layout(packing.mode, shape, dtype, BYTE_TYPES.get(part.dtype, torch.uint8), packing.block)
        columns = self.memory.take((depth,), torch.float32) if packing.column_scale else None
        if self.reader:
            self.reader.each_run(part, depth, lambda rows, run: _write(q, rows.start, cast(PackedRows, run).rows))
            if columns is not None and packing.column_scale:
                self.reader.read([packing.column_scale], columns)
        return PackedRows(q, packing.group, columns)

    def into(self, memory: Memory, reader: Reader | None) -> "Builder":
        return replace(self, memory=memory, reader=reader)


def _stays_packed(part: Stored) -> bool:
    mode = part.packing.mode if part.packing else None
    return mode is not None and (mode not in BLOCK_FORMATS or part.shape[-1] % BLOCK_FORMATS[mode].values == 0)


def _eight_bits_as_stored(parts: list[Stored], quant: str | None) -> tuple[str, int] | None:
    """Rotated INT8 is made for eight-bit products. FP8 takes them when they are asked for."""
    kinds = {
        (part.dtype, part.packing.mode, part.packing.group)
        if part.packing
        and not (part.packing.column_scale or part.packing.block)
        and (quant or not part.packing.weights_only)
        else ("", "", 0)
        for part in parts
    }
    if len(kinds) != 1:
        return None
    dtype, mode, group = kinds.pop()
    suits = group in GROUPS[:-1] and quant in (None, "int8") if dtype == "I8" else (dtype, quant) == ("F8_E4M3", "fp8")
    return (mode, group) if suits and group in GROUPS else None


def _height(run: PackedRows | Tensor, width: int) -> int:
    return (run if isinstance(run, Tensor) else run.rows).shape.numel() // width


def _write(whole: QuantizedTensor, first: int, rows: QuantizedTensor) -> None:
    for tensor, some in zip(whole.tensors.values(), rows.tensors.values(), strict=True):
        as_copyable(tensor[first : first + len(some)] if tensor.ndim else tensor).copy_(as_copyable(some))


def _write_blocks(blocks: QuantizedTensor, first: int, run: PackedRows | Tensor) -> None:
    shape = _height(run, blocks.shape[1]), blocks.shape[1]
    if isinstance(run, PackedRows) and (run.rows.mode, run.rows.shape) == (blocks.mode, shape):
        _write(blocks, first, run.rows)
    else:
        _write(blocks, first, quantize_tensor(dense_rows(run, shape, blocks.dtype), blocks.mode))


def _random(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Values that keep activations near 1, the same in every type. Zeros would run faster than real weights do."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    mean = float("norm" in name and not name.endswith("bias"))
    deviation = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, deviation, generator=generator)
