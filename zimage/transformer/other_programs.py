"""Notices when other programs take or free much of a card's memory."""

import time

import torch

from zimage import devices

# Asking the driver at every step would slow the shortest steps.
SECONDS_BETWEEN_CHECKS = 1


class OtherPrograms:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.left_bytes, self.checked_at = self._left_now(), time.monotonic()

    def have_changed(self) -> bool:
        """Returns whether they hold much more or much less than when this was made."""
        if time.monotonic() - self.checked_at < SECONDS_BETWEEN_CHECKS:
            return False
        self.checked_at = time.monotonic()
        return abs(self._left_now() - self.left_bytes) >= devices.LEAST_CHANGE

    def _left_now(self) -> float:
        return devices.left_by_others(self.device) if self.device.type == "cuda" else 0
