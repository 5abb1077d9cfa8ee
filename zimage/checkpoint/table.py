"""A matrix that stays in its file, for the text encoder's embedding: a prompt reads a few KB of its 778 MB."""

import math

import torch
from torch import Tensor

from zimage.checkpoint.containers.stored import OpenFile, Stored, dense_rows
from zimage.formats.blocks import BLOCK_FORMATS


class StoredTable:
    def __init__(self, stored: Stored, dtype: torch.dtype) -> None:
        self.stored = stored
        self.dtype = dtype
        self.file = OpenFile(stored.file)
        mode = stored.packing.mode if stored.packing else ""
        block = BLOCK_FORMATS[mode].values if mode in BLOCK_FORMATS else 1
        self.rows_at_once = block // math.gcd(block, stored.shape[1])
        """The fewest rows that are whole blocks."""

    def __call__(self, ids: list[int]) -> Tensor:
        self.file.check()
        rows = {index: self._row(index) for index in set(ids)}
        return torch.stack([rows[index] for index in ids])

    def _row(self, index: int) -> Tensor:
        first = index - index % self.rows_at_once
        shape = (self.rows_at_once, self.stored.shape[1])
        raw = self.file.values(self.stored, first * shape[1], math.prod(shape))
        rows = self.file.packed_rows(self.stored, raw, first, shape) if self.stored.packing else raw
        return dense_rows(rows, shape, self.dtype)[index - first]
