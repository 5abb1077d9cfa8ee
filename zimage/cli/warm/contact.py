"""How a command finds the warm process, and what the two say to each other.

They talk over a Unix socket or a Windows pipe. Each first proves that it has the key, which is in a file that only its
owner can read, so nothing is unpickled from anyone else.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from zimage import files
from zimage.request.model import DEFAULT_MODEL, PLACEMENT_SETTINGS, ModelSpec
from zimage.version import __version__

# These choose the GPU and the model's files.
VARIABLES = ("CUDA_", "HF_", "PYTORCH_")
# One command may spell out what another leaves to the defaults, as `--from` does, so only the engine can compare these.
CHOICES = ("variant", *PLACEMENT_SETTINGS)
Identity = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Terminal:
    """What the warm process must know to act as the command would."""

    folder: str
    umask: int
    columns: int
    is_terminal: bool
    encoding: str


@dataclass(frozen=True)
class Command:
    work: Callable[..., Any]
    """It takes a function that returns the engine."""
    spec: ModelSpec
    minutes: float | None
    terminal: Terminal


def folder() -> Path:
    return files.cache_folder() / "warm"


def identity(spec: ModelSpec) -> Identity:
    """Returns what must be equal for a warm process to serve a command, and the command's choices."""
    model = {"model": DEFAULT_MODEL} | {name: _in_its_real_folder(value) for name, value in spec.to_json().items()}
    choices = {name: model.pop(name, None) for name in CHOICES}
    variables = {name: value for name, value in os.environ.items() if name.startswith(VARIABLES)}
    return json.dumps([__version__, sys.prefix, __file__, model, variables], sort_keys=True), choices


def _in_its_real_folder(value: Any) -> Any:
    """A file is the same from whichever folder it is named. A link keeps its own name, which pictures record."""
    if isinstance(value, str) and (path := Path(value)).is_absolute():
        return str(Path(os.path.realpath(path.parent), path.name))
    return value


def publish(address: str, key: bytes) -> None:
    folder().chmod(0o700)
    files.write_atomically(folder() / "contact.json", json.dumps({"address": address, "key": key.hex()}).encode())


def withdraw() -> None:
    (folder() / "contact.json").unlink(missing_ok=True)


def connect() -> Connection | None:
    """Returns None if no process is there, as after a kill."""
    try:
        with (folder() / "contact.json").open("rb") as file:
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            contact = json.load(file)
        return Client(contact["address"], authkey=bytes.fromhex(contact["key"]))
    except (OSError, EOFError, ValueError, KeyError, AuthenticationError):
        return None
