"""The LoRAs that requests may ask for. A name is looked up in the folder's listing, and is never made into a path."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from zimage.errors import CheckpointError
from zimage.serve.jobs import MOST_LORAS, Refused

if TYPE_CHECKING:
    from zimage.pipeline.pipeline import ZImagePipeline


class LoraFolder:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.recent: list[str] = []

    def listing(self) -> dict[str, Path]:
        return {file.stem: file for file in sorted(self.path.glob("*.safetensors"))} if self.path else {}

    def find(self, names: Sequence[str]) -> list[Path]:
        known = self.listing() if names else {}
        for name in names:
            if name not in known:
                raise Refused(f"there is no LoRA {name[:80]!r}; /v1/loras lists them", "loras")
        return [known[name] for name in names]

    def activate(self, pipe: "ZImagePipeline", loras: Sequence[tuple[str, float]]) -> None:
        """The most recently used stay in main memory. A file that has changed is read again."""
        adapters = []
        for path in self.find([name for name, _ in loras]):
            adapters.append(adapter := f"{path.name} {path.stat().st_mtime_ns}")
            if adapter not in self.recent:
                try:
                    pipe.load_lora_weights(path, adapter)
                except CheckpointError as error:
                    raise Refused(str(error).replace(str(path), path.name), "loras") from None
            self.recent = [*(each for each in self.recent if each != adapter), adapter]
            while len(self.recent) > MOST_LORAS:
                pipe.delete_adapters(self.recent.pop(0))
        pipe.set_adapters(adapters, [strength for _, strength in loras])
