"""Keeps the weights that LoRAs change as they are stored, so that the next change need not read the model's files."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from zimage.checkpoint.containers.stored import FLOAT_TYPES, Container, OpenFile, Stored
from zimage.checkpoint.reader import Reader, Take
from zimage.loading.memory import PinningRefused, pinned_as_cache

# For each stored tensor, the type to which it is converted before use.
Wanted = dict[Stored, torch.dtype]


class PlainWeights:
    """Each is on the device, in pinned main memory, or only in its file. All three give the same weights."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_device: dict[Stored, Tensor] = {}
        self.in_host: dict[Stored, Tensor] = {}
        self.pinned: list[Tensor] = []
        """The memory of `in_host`, which is pinned only while these live."""
        self.may_pin = False

    @property
    def device_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.on_device.values())

    @functools.cached_property
    def copy_stream(self) -> torch.cuda.Stream:
        """Each stream has cached memory of its own, so every change uses this one."""
        return torch.cuda.Stream(self.device)

    def keep(self, wanted: Wanted, device_bytes: float) -> None:
        """Reads what is not kept yet, as far as there is room.

        Pinned memory is taken from other programs, so it waits for a second call, which shows that more will come.
        """
        room = device_bytes - self.device_bytes
        on_device, in_host, pinned = {}, {}, []
        can_pin, self.may_pin = self.may_pin, self.device.type == "cuda"
        kept = self.on_device.keys() | self.in_host.keys()
        missing = [(part, dtype) for part, dtype in wanted.items() if part not in kept]
        if not missing:
            return
        with Reader(self.device) as reader:
            for part, dtype in missing:
                source, dtype = _as_kept(part, dtype)
                size = source.count * dtype.itemsize
                if size <= room:
                    room -= size
                    on_device[part] = reader.read([source], torch.empty(source.count, dtype=dtype, device=self.device))
                elif can_pin:
                    try:
                        pinned.append(pinned_as_cache(size, self.device))
                        in_host[part] = reader.read([source], pinned[-1].view(dtype))
                    except PinningRefused:
                        can_pin = False
        self.on_device |= on_device
        self.in_host |= in_host
        self.pinned += pinned

    def shrink(self, device_bytes: float) -> None:
        excess = self.device_bytes - device_bytes
        while excess > 0 and self.on_device:
            excess -= self.on_device.popitem()[1].nbytes


def _as_kept(part: Stored, dtype: torch.dtype) -> tuple[Stored, torch.dtype]:
    """Packed values are kept as their bytes, and floats in the narrower of the two types."""
    if part.packing:
        return replace(part, dtype="U8", shape=(part.end - part.start,), packing=None), torch.uint8
    return part, min(FLOAT_TYPES[part.dtype], dtype, key=lambda each: each.itemsize)


class PlainReader(Reader):
    """It gives each kept tensor whole, on the caller's thread, and leaves only the others to the reading threads."""

    def __init__(self, plain: PlainWeights) -> None:
        super().__init__(plain.device)
        self.kept = plain.on_device | plain.in_host
        self.copy_stream = plain.copy_stream if plain.in_host else None
        self.files: dict[Container, OpenFile] = {}
        self.waiting: Callable[[], object] = lambda: None
        """The work on the tensor that was copied last. It is queued while the next one is on its way."""

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            if not failure:
                self.waiting()
        finally:
            self.waiting = lambda: None
            super().__exit__(failure, *details)

    def needs_runs(self, part: Stored) -> bool:
        return part in self.kept or super().needs_runs(part)

    def each_run(self, part: Stored, width: int, take: Take) -> None:
        if (values := self.kept.get(part)) is None:
            super().each_run(part, width, take)
        elif values.device == self.device:
            self._pass_whole(part, width, take, values)
        else:
            assert self.copy_stream is not None
            with torch.cuda.stream(self.copy_stream):
                values = values.to(self.device, non_blocking=True)
            values.record_stream(torch.cuda.current_stream(self.device))
            self.waiting()
            self.waiting = functools.partial(self._pass_whole, part, width, take, values)
            self.copy_stream.synchronize()

    def _pass_whole(self, part: Stored, width: int, take: Take, values: Tensor) -> None:
        shape = part.count // width, width
        if not part.packing:
            take(slice(0, shape[0]), values.view(shape))
            return
        if part.file not in self.files:  # Any scales that are stored apart from the values are still read from it.
            self.files[part.file] = OpenFile(part.file)
        take(slice(0, shape[0]), self.files[part.file].packed_rows(part, values, 0, shape))
