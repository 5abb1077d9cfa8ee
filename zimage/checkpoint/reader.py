"""Reads tensors on several threads, straight into their joined and converted layout on the device."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from zimage.checkpoint.headers import Stored
from zimage.errors import CheckpointError

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
THREADS = min(12, os.cpu_count() or 1)
BUFFER_BYTES = 16 << 20


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error


class _Lane:
    """One thread's buffer, stream and open file. Every call that it saves is one wait fewer for Python's lock."""

    def __init__(self, device: torch.device, size: int) -> None:
        on_gpu = device.type == "cuda"
        self.stream = torch.cuda.Stream(device) if on_gpu else None
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
        buffer = torch.empty(size + -size % 8, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        self.bytes = buffer.numpy().data
        self.typed = {name: buffer.view(dtype) for name, dtype in DTYPES.items()}
        self.file: io.BufferedReader | None = None

    def fill(self, rows: Tensor, part: Stored, start: int, size: int) -> None:
        as_stored = rows.is_cpu and rows.dtype == DTYPES[part.dtype] and rows.is_contiguous()
        target = rows.view(-1).view(torch.uint8).numpy().data if as_stored else self.bytes[:size]
        with reading(part.path):
            if self.file is None or self.file.name != str(part.path):
                self.close()
                self.file = part.path.open("rb")
            self.file.seek(start)
            if self.file.readinto(target) != size:
                raise OSError("it was cut short while being read")
        if as_stored:
            return
        # Only a copy that does not block converts the type on the GPU.
        rows.copy_(self.typed[part.dtype][: rows.numel()].view(rows.shape), non_blocking=self.stream is not None)
        if self.stream is not None:
            self.stream.synchronize()

    def close(self) -> None:
        if self.file:
            self.file.close()


class Reader:
    """Tensors are filled in the background, and are complete when the `with` block ends.

    The host holds one buffer a thread, whatever the model's size.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = ThreadPoolExecutor(THREADS, "zimage-reader")
        self.jobs: list[Future[None]] = []
        self.lanes: dict[int, _Lane] = {}

    def __enter__(self) -> Self:
        if self.device.type == "cuda":
            # The lanes have their own streams, and the allocator may hand out memory that queued work still uses.
            torch.cuda.synchronize(self.device)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            for job in [] if failure else self.jobs:
                job.result()
        finally:
            self.pool.shutdown(cancel_futures=True)
            for lane in self.lanes.values():
                lane.close()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # What the lanes' streams cached is of no use to any other.

    def read(self, parts: list[Stored], tensor: Tensor) -> Tensor:
        as_stored = tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor  # Filters are stored channels-first.
        row_values = tensor.numel() // len(tensor)
        for part, rows in zip(parts, as_stored.split([part.count // row_values for part in parts]), strict=True):
            row_bytes, start = row_values * DTYPES[part.dtype].itemsize, part.start
            for run in rows.split(max(1, BUFFER_BYTES // row_bytes)):
                size = len(run) * row_bytes
                self.jobs.append(self.pool.submit(self._fill, run, part, start, size))
                start += size
                if self.device.type not in ("cpu", "cuda"):  # MPS takes work from one thread at a time.
                    self.jobs.pop().result()
        return tensor

    def _fill(self, rows: Tensor, part: Stored, start: int, size: int) -> None:
        lane = self.lanes.get(threading.get_ident())
        if lane is None or len(lane.bytes) < size:
            if lane:
                lane.close()
            lane = self.lanes[threading.get_ident()] = _Lane(self.device, max(size, BUFFER_BYTES))
        lane.fill(rows, part, start, size)
