"""The memory that a model may use, as other programs take and free theirs."""

import torch

from zimage import devices

# The system and other programs leave us this share of main memory.
HOST_SHARE = 0.85


class Room:
    def __init__(self, device: torch.device, max_bytes: float) -> None:
        self.gpu = device if device.type == "cuda" else None
        self.other_tensors = torch.cuda.memory_allocated(device) if self.gpu else 0
        """The bytes that this process had on the GPU before the model."""
        usable = devices.allocator_limit(device) if self.gpu else devices.capacity(device) * HOST_SHARE
        self.limit = min(usable - self.other_tensors, max_bytes)

    def now(self, planned: float | None = None) -> float:
        """Returns the bytes for the weights and the work. `planned` is the room of the plan in force, if any."""
        if not self.gpu:
            return self.limit
        room = min(devices.left_by_others(self.gpu) - self.other_tensors, self.limit)
        return planned if planned is not None and abs(room - planned) < devices.LEAST_CHANGE else room
