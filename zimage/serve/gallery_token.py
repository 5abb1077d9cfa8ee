"""The secret that keeps a gallery from the machine's other users, on a server that has no API key."""

import os
import re
import secrets
from pathlib import Path

from filelock import FileLock

from zimage import files
from zimage.notices import tell

TOKEN = re.compile("[0-9a-f]{48}")


def load_or_create(path: Path) -> str:
    """The token is stored, so that a bookmark survives a restart. Only its owner can read the file."""
    new_token = secrets.token_hex(24)
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Two servers that start together must agree on one token.
        with FileLock(path.with_suffix(".lock")):
            stored = path.read_text("ascii", "replace").strip() if _is_private(path) else ""
            if TOKEN.fullmatch(stored):
                return stored
            files.write_atomically(path, new_token.encode(), private=True)
    except OSError as error:
        tell(f"cannot store the gallery's token in {path} ({error.strerror}), so its link will change at each start")
    return new_token


def _is_private(path: Path) -> bool:
    """A token that others could read or write is no secret. Windows protects the user's whole data folder instead."""
    if not path.exists():
        return False
    if not hasattr(os, "getuid"):
        return True
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077
