"""Reads tensors on several threads, straight into their joined and converted layout on the device."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor

from zimage.checkpoint.headers import Stored
from zimage.errors import CheckpointError

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
THREADS = min(12, os.cpu_count() or 1)
BUFFER_BYTES = 16 << 20


class Reader:
    """Tensors are filled in the background, and are complete when the `with` block ends.

    The host holds one buffer a thread, whatever the model's size.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = ThreadPoolExecutor(THREADS, "zimage-reader")
        self.jobs: list[Future[None]] = []
        self.local = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            for job in [] if failure else self.jobs:
                job.result()
        finally:
            self.pool.shutdown(cancel_futures=True)

    def read(self, parts: list[Stored], tensor: Tensor) -> Tensor:
        # The allocator may hand out memory that work queued on this stream still uses.
        free = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        as_stored = tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor  # Filters are stored channels-first.
        row_values = tensor.numel() // len(tensor)
        for part, rows in zip(parts, as_stored.split([part.count // row_values for part in parts]), strict=True):
            row_bytes = row_values * DTYPES[part.dtype].itemsize
            step = max(1, BUFFER_BYTES // row_bytes)
            for first in range(0, len(rows), step):
                start = part.start + first * row_bytes
                self.jobs.append(self.pool.submit(self._fill, rows[first : first + step], part, start, free))
                if self.device.type not in ("cpu", "cuda"):  # MPS takes work from one thread at a time.
                    self.jobs.pop().result()
        return tensor

    def _fill(self, rows: Tensor, part: Stored, start: int, free: torch.cuda.Event | None) -> None:
        size = rows.numel() * DTYPES[part.dtype].itemsize
        if len(getattr(self.local, "buffer", ())) < size:
            self.local.buffer = torch.empty(
                max(size, BUFFER_BYTES), dtype=torch.uint8, device="cpu", pin_memory=bool(free)
            )
            self.local.stream = torch.cuda.Stream(self.device) if free else None
        buffer = self.local.buffer[:size]
        try:
            with part.path.open("rb") as file:
                file.seek(start)
                if file.readinto(buffer.numpy()) != size:
                    raise OSError("it was cut short while being read")
        except OSError as error:
            raise CheckpointError(f"cannot read {part.path}: {error.strerror or error}") from error
        values = buffer.view(DTYPES[part.dtype]).view(rows.shape)
        if free is None:
            rows.copy_(values)
            return
        with torch.cuda.stream(self.local.stream):
            self.local.stream.wait_event(free)
            rows.copy_(values, non_blocking=True)  # Not blocking, torch converts on the GPU.
            self.local.stream.synchronize()
