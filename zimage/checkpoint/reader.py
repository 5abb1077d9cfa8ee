"""Reads tensors on several threads, straight into their joined and converted layout on the device."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from zimage.checkpoint.containers.stored import FLOAT_TYPES, OpenFile, Stored, dense_rows
from zimage.host_memory import host_bytes, pin
from zimage.model.projections import PackedRows

THREADS = min(12, os.cpu_count() or 1)
BUFFER_BYTES = 16 << 20
# The most values in a run of rows that has to be converted. The converting thread holds a few FP32 copies of one.
CONVERTED_VALUES = 8 << 20
# A multiple of this many rows is a whole number of blocks in every format.
BLOCK_ROWS = 256
# The types that are read with no unpacking.
PLAIN_TYPES = FLOAT_TYPES | {"U8": torch.uint8}
# A function that receives a run of rows: which rows they are, and their data.
Take = Callable[[slice, PackedRows | Tensor], object]


@functools.cache
def _reading_threads(process: int) -> ThreadPoolExecutor:
    """All readers of a process share these. A forked process does not inherit its parent's threads."""
    return ThreadPoolExecutor(THREADS, "zimage-reader")


@functools.cache
def _converting_thread(process: int) -> ThreadPoolExecutor:
    """Several threads would be slower, since each launch waits for the GIL, and each would keep a cuBLAS workspace."""
    return ThreadPoolExecutor(1, "zimage-converter")


@dataclass
class _Channel:
    """What a thread keeps for one device, from one reader to the next."""

    stream: torch.cuda.Stream | None
    buffer: Tensor | None = None


@functools.cache
def _channel(thread: int, device: torch.device) -> _Channel:
    """It is not thread-local, since a fork would then unpin the buffer in a process that cannot use CUDA."""
    return _Channel(torch.cuda.Stream(device))


def _use_channel(device: torch.device) -> _Channel:
    """Returns this thread's channel, and puts the thread's work on that stream. Without a GPU nothing is kept."""
    if device.type != "cuda":
        return _Channel(None)
    channel = _channel(threading.get_ident(), device)
    assert channel.stream is not None
    torch.cuda.set_stream(channel.stream)
    return channel


class _ThreadState:
    """One thread's buffer, stream and open file. Reusing them saves calls, each of which waits for the GIL."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.channel = _use_channel(device)
        self.stream = self.channel.stream
        self.file: OpenFile | None = None
        self._make_buffer(BUFFER_BYTES)

    def _make_buffer(self, size: int) -> None:
        if self.channel.buffer is None or len(self.channel.buffer) < size:
            self.channel.buffer = host_bytes(size + -size % 8)
            if self.stream is not None:
                self.channel.buffer.numpy().fill(0)  # The driver would touch the pages for one thread at a time.
                pin(self.channel.buffer, self.device)  # If that is refused, it copies through a buffer of its own.
        self.buffer = self.channel.buffer
        self.bytes = self.buffer.numpy().data
        self.typed = {name: self.buffer.view(dtype) for name, dtype in PLAIN_TYPES.items()}

    def _open(self, part: Stored) -> OpenFile:
        if self.file is None or self.file.file != part.file:
            self.file = OpenFile(part.file)
        return self.file

    def _read(self, part: Stored, first: int, count: int) -> int:
        start, size = part.span(first, count)
        if size > len(self.bytes):
            self._make_buffer(size)
        self._open(part).read_into(self.bytes[:size], start)
        return size

    def fill(self, rows: Tensor, part: Stored, first: int) -> None:
        if rows.is_cpu and rows.dtype == PLAIN_TYPES[part.dtype] and rows.is_contiguous():
            self._open(part).read_into(rows.view(-1).view(torch.uint8).numpy().data, part.span(first, 0)[0])
            return
        self._read(part, first, rows.numel())
        # Only a copy that does not block converts the type on the GPU.
        rows.copy_(self.typed[part.dtype][: rows.numel()].view(rows.shape), non_blocking=self.stream is not None)

    def pass_rows(self, take: Take, part: Stored, rows: slice, width: int) -> None:
        """Reads the rows, and lends this thread's buffer and file to the converting thread until it is done."""
        size = self._read(part, rows.start * width, (rows.stop - rows.start) * width)

        def convert() -> torch.cuda.Event | None:
            stream = _use_channel(self.device).stream
            raw = self.buffer[:size].to(self.device, non_blocking=stream is not None)
            shape = rows.stop - rows.start, width
            if part.packing:
                take(rows, self._open(part).packed_rows(part, raw, rows.start, shape))
            else:
                take(rows, raw.view(FLOAT_TYPES[part.dtype]).view(shape))
            # The wait for a blocking event sleeps, which leaves a core to the converting thread.
            return None if stream is None else stream.record_event(torch.cuda.Event(blocking=True))

        if done := _converting_thread(os.getpid()).submit(convert).result():
            done.synchronize()


class Reader:
    """Tensors are filled in the background, and are complete when the `with` block ends.

    Main memory holds one buffer for each reading thread, whatever the model's size. One more thread does all the
    converting, so the device holds the temporaries of only one run of rows.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.jobs: list[Future[None]] = []
        self.states: dict[int, _ThreadState] = {}

    def __enter__(self) -> Self:
        if self.device.type == "cuda":
            # The threads have their own streams, and the allocator may hand out memory that queued work still uses.
            torch.cuda.synchronize(self.device)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        used_threads = bool(self.jobs)
        try:
            if not failure:
                for job in self.jobs:
                    job.result()
        finally:
            wait([job for job in self.jobs if not job.cancel()])
            self.jobs.clear()
            self.states.clear()
        if self.device.type == "cuda" and used_threads:
            torch.cuda.empty_cache()  # Other streams cannot reuse the memory that the threads' streams cached.

    def read(self, parts: list[Stored], tensor: Tensor) -> Tensor:
        """Fills the tensor with the parts' values, one after another."""
        as_stored = tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor  # Filters are stored channels-first.
        row_values = tensor.numel() // len(tensor)
        for part, rows in zip(parts, as_stored.split([part.count // row_values for part in parts]), strict=True):
            if self.needs_runs(part):
                self._expand(part, rows)
                continue
            step = max(1, BUFFER_BYTES // (row_values * PLAIN_TYPES[part.dtype].itemsize))
            for index, run in enumerate(rows.split(step)):
                self._submit(_ThreadState.fill, run, part, index * step * row_values)
        return tensor

    def needs_runs(self, part: Stored) -> bool:
        """Returns whether the part must come through `each_run`, and cannot be copied straight from its file."""
        return part.packing is not None

    def each_run(self, part: Stored, width: int, take: Take) -> None:
        """Calls `take` in the background with each run of rows, as stored, on the device."""
        height = part.count // width
        in_a_buffer = BUFFER_BYTES * part.count // (part.end - part.start)
        step = max(1, min(CONVERTED_VALUES, in_a_buffer) // (width * BLOCK_ROWS)) * BLOCK_ROWS
        for first in range(0, height, step):
            rows = slice(first, min(first + step, height))
            self._submit(_ThreadState.pass_rows, take, part, rows, width)

    def _expand(self, part: Stored, dense: Tensor) -> None:
        def take(rows: slice, run: PackedRows | Tensor) -> None:
            dense[rows] = dense_rows(run, dense[rows].shape, dense.dtype)

        self.each_run(part, dense[0].numel(), take)

    def _submit(self, job: Callable[..., None], *arguments: object) -> None:
        self.jobs.append(_reading_threads(os.getpid()).submit(self._run, job, *arguments))
        if self.device.type not in ("cpu", "cuda"):  # MPS takes work from one thread at a time.
            self.jobs.pop().result()

    def _run(self, job: Callable[..., None], *arguments: object) -> None:
        if threading.get_ident() not in self.states:
            self.states[threading.get_ident()] = _ThreadState(self.device)
        state = self.states[threading.get_ident()]
        job(state, *arguments)
        if state.stream is not None:
            state.stream.synchronize()
