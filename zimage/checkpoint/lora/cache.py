"""The LoRAs that were read most recently."""

import functools
from pathlib import Path

from zimage.checkpoint.containers.stored import version_of
from zimage.checkpoint.lora.reading import Lora, read_lora
from zimage.checkpoint.part import Part
from zimage.errors import CheckpointError, LoraError
from zimage.files import reading

RECENT_LORAS = 16


class LoraCache:
    """A file gives the same `Lora` object until it changes, so a model can see that it has already merged that one."""

    def __init__(self, transformer: Part) -> None:
        self._read = functools.lru_cache(RECENT_LORAS)(lambda path, version: read_lora(path, transformer))

    def read(self, path: Path) -> Lora:
        try:
            with reading(path):
                return self._read(path, (path.resolve(), version_of(path.stat())))
        except CheckpointError as error:
            raise LoraError(str(error)) from None
