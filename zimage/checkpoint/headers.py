"""What a safetensors file holds, and where. No other format is opened, so a checkpoint cannot run code."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from zimage.errors import CheckpointError

MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull` or download the file itself",
    b"GGUF": "is a GGUF file, which zimage does not read; use a safetensors file",
    b"PK\x03\x04": "is a zip or pickle checkpoint, which could run code; use a safetensors file",
    b"\x80\x02": "is a pickle checkpoint, which could run code; use a safetensors file",
    b"<": "is a web page, not the weights; download the file itself",
}


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def read_header(path: Path) -> dict[str, Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(32)
            length = int.from_bytes(opening[:8], "little")
            if size > 8 and (length > MOST_HEADER_BYTES or opening[8:9] != b"{"):
                kinds = (kind for magic, kind in LOOKALIKES.items() if opening.startswith(magic))
                raise CheckpointError(
                    f"{path} {next(kinds, 'is not a safetensors file; check the name, or download it again')}"
                )
            _require_bytes(path, size, 8 + length)
            file.seek(8)
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {
            name: Stored(
                path, entry["dtype"], tuple(entry["shape"]), *(8 + length + at for at in entry["data_offsets"])
            )
            for name, entry in header.items()
        }
        _require_bytes(path, size, max((tensor.end for tensor in tensors.values()), default=0))
        with safe_open(path, "numpy"):  # The library checks that types, shapes and offsets agree.
            return tensors
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error}); download it again") from error


def _require_bytes(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CheckpointError(f"{path} is cut short: it has {size:,} of at least {needed:,} bytes; download it again")
