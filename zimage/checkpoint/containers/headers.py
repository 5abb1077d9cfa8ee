"""What a file of weights holds, and where. Only safetensors and GGUF are opened, so a checkpoint cannot run code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open

from zimage.checkpoint.containers import gguf_file
from zimage.checkpoint.containers.stored import Stored, WeightsFile, version_of
from zimage.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # This is safetensors' own limit.
# What to say of a file that begins with these bytes.
LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull` or download the file itself",
    b"PK\x03\x04": "is a zip or pickle checkpoint, which could run code; use a safetensors file",
    b"\x80\x02": "is a pickle checkpoint, which could run code; use a safetensors file",
    b"<": "is a web page, not the weights; download the file itself",
}
UNKNOWN = "is not a safetensors file, nor GGUF; check the name, or download it again"


@dataclass(frozen=True)
class Header:
    container: str
    tensors: dict[str, Stored]
    metadata: dict[str, Any]


def read_header(path: Path) -> Header:
    try:
        file = WeightsFile(path, version_of(path.stat()))
        with path.open("rb") as stream:
            opening = stream.read(32)
            if opening.startswith(gguf_file.MAGIC):
                header = Header("GGUF", *gguf_file.read(file, stream))
            else:
                header = _read_safetensors(file, stream, opening)
        _require_bytes(file, max((tensor.end for tensor in header.tensors.values()), default=0))
        if header.container == "safetensors":
            with safe_open(path, "numpy"):  # The library checks that types, shapes and offsets agree.
                pass
        return header
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except EOFError:
        raise CheckpointError(f"{path} is cut short, or has a damaged header; download it again") from None
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error}); download it again") from error


def _read_safetensors(file: WeightsFile, stream: BinaryIO, opening: bytes) -> Header:
    length = int.from_bytes(opening[:8], "little")
    if len(opening) > 8 and (length > MAX_HEADER_BYTES or opening[8:9] != b"{"):
        faults = (fault for magic, fault in LOOKALIKES.items() if opening.startswith(magic))
        raise CheckpointError(f"{file.path} {next(faults, UNKNOWN)}")
    _require_bytes(file, 8 + length)
    stream.seek(8)
    entries = json.loads(stream.read(length))
    metadata = entries.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in entries.items():
        start, end = (8 + length + at for at in entry["data_offsets"])
        tensors[name] = Stored(file, entry["dtype"], tuple(entry["shape"]), start, end)
    return Header("safetensors", tensors, metadata)


def _require_bytes(file: WeightsFile, needed: int) -> None:
    if file.size < needed:
        raise CheckpointError(
            f"{file.path} is cut short: it has {file.size:,} of at least {needed:,} bytes; download it again"
        )
