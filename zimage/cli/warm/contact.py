"""How a command finds the warm process, and what the two say to each other. It keeps its imports few and quick.

They talk over a Unix socket or a Windows pipe. Each first proves that it has the key, which is in a folder that only
its owner can read, so nothing is unpickled from anyone else.

A command sends one `Message`. It then gets pairs of a kind and a value. Any of the last three ends the conversation:

    ("begun", None)                      the process has taken the work
    ("stdout", text), ("stderr", text)   output; stdout may also get a picture's bytes
    ("exit", status)                     the work has ended
    ("declined", None)                   the command is to parse its arguments itself
    ("answer", description)              the process's status, or its last word once it has freed its memory
"""

import os
import stat
import sys
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zimage import files
from zimage.version import __version__

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

# Its "question" is "arguments", "work", "status", "stop" or "give way". It holds only built-in types, so that any
# version of zimage can read it.
Message = dict[str, Any]
KEY_BYTES = 32


def folder() -> Path:
    """There is one process for each cache folder. The cache may be deleted at any time, so this lies outside it."""
    name = f"{zlib.crc32(os.fsencode(files.cache_folder())):08x}"
    if sys.platform == "win32":
        return Path(os.environ["LOCALAPPDATA"], f"zimage-warm-{name}")
    # TMPDIR may differ between a user's shells, and may be too long for a socket's address.
    return Path("/tmp", f"zimage-warm-{os.getuid()}-{name}")


def is_private() -> bool:
    """Anyone can make a folder in /tmp, so one that is not the user's alone is never used."""
    if sys.platform == "win32":
        return True
    status = folder().lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def new_address() -> str:
    """Each process has its own, since one may still be ending while the next starts."""
    if sys.platform == "win32":
        return rf"\\.\pipe\zimage-warm-{os.getpid()}"
    return str(folder() / f"socket-{os.urandom(4).hex()}")


def installation() -> list[str]:
    """Returns what tells this zimage from another."""
    return [__version__, sys.prefix, __file__]


def publish(address: str, key: bytes) -> None:
    files.write_atomically(folder() / "contact", key + os.fsencode(address))


def withdraw() -> None:
    (folder() / "contact").unlink(missing_ok=True)


def connect() -> "Connection | None":
    """Returns None if no process is there, as after a kill."""
    try:
        if not is_private():
            return None
        published = (folder() / "contact").read_bytes()
    except OSError:
        return None
    from multiprocessing import AuthenticationError
    from multiprocessing.connection import Client

    try:
        return Client(os.fsdecode(published[KEY_BYTES:]), authkey=published[:KEY_BYTES])
    except (OSError, EOFError, AuthenticationError):
        return None
