"""A matrix that stays in its file, for the text encoder's embedding: a prompt reads a few KB of its 778 MB."""

import os
import weakref

import torch
from torch import Tensor

from zimage.checkpoint.headers import Stored
from zimage.checkpoint.reader import DTYPES, reading


class StoredTable:
    """The file is held open, so it may be deleted or replaced by another, but not written to."""

    def __init__(self, stored: Stored, dtype: torch.dtype) -> None:
        self.stored, self.dtype = stored, dtype
        with reading(stored.path):
            self.file = stored.path.open("rb", buffering=0)
            weakref.finalize(self, self.file.close)
            self.version = self._version()

    def __call__(self, ids: list[int]) -> Tensor:
        stored = self.stored
        rows = torch.empty(len(ids), (stored.end - stored.start) // stored.shape[0], dtype=torch.uint8, device="cpu")
        with reading(stored.path):
            for index, row in zip(ids, rows.numpy(), strict=True):
                self.file.seek(stored.start + index * len(row))
                self.file.readinto(row)
            if self._version() != self.version:
                raise OSError("it has been written to since the model was loaded; load the model again")
        return rows.view(DTYPES[stored.dtype]).to(self.dtype)

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns
