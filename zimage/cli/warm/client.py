"""The command's side. It imports no torch."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, cast

import zimage
from zimage import files
from zimage.cli.announcing import open_model
from zimage.cli.warm import contact
from zimage.errors import ZImageError
from zimage.request.model import ModelSpec

Result = TypeVar("Result")
MAX_ATTEMPTS = 20


def run(work: Callable[..., Result], spec: ModelSpec, minutes: float | None) -> Result:
    """Calls `work` with a function that opens the model: in the warm process if there is one, or one is asked for."""
    for _ in range(MAX_ATTEMPTS):
        connection = contact.connect() or (_start() if minutes else None)
        if connection is None:
            return work(lambda: open_model(spec))
        with connection:
            if _is_accepted(connection, contact.identity(spec)):
                connection.send(contact.Command(work, spec, minutes, _terminal()))
                return cast(Result, _relay(connection))
    raise ZImageError("the warm process keeps giving way to other commands; try again without --keep-warm")


def ask(question: str) -> str | None:
    """Sends "status", "stop" or "give way", and returns the process's description of itself, if there is one."""
    if connection := contact.connect():
        with connection, contextlib.suppress(EOFError, OSError):
            connection.send((question, None))
            return str(connection.recv())
    return None


def _is_accepted(connection: Connection, identity: contact.Identity) -> bool:
    """Waits for this command's turn. A process with another model ends instead."""
    try:
        connection.send(("run", identity))
        return connection.recv() == "accepted"
    except (EOFError, OSError):
        return False


def _relay(connection: Connection) -> Any:
    interrupted = False
    while True:
        try:
            kind, value = connection.recv()
        except KeyboardInterrupt:
            if interrupted:
                raise
            interrupted = True
            connection.send("interrupt")  # It still saves and names the pictures that are finished.
            continue
        except (EOFError, OSError):
            raise ZImageError("the warm process ended during this command; run the command again") from None
        if kind == "result":
            return value
        if kind == "error":
            raise value
        print(value, end="", file=getattr(sys, kind), flush=True)


def _terminal() -> contact.Terminal:
    os.umask(umask := os.umask(0o077))
    columns = shutil.get_terminal_size().columns
    return contact.Terminal(str(Path.cwd()), umask, columns, sys.stderr.isatty(), sys.stderr.encoding)


def _start() -> Connection:
    from filelock import FileLock

    with files.writing(contact.folder()):
        contact.folder().mkdir(0o700, parents=True, exist_ok=True)
    log = contact.folder() / "log"
    with FileLock(contact.folder() / "start.lock"):
        if connection := contact.connect():  # Another command has started it meanwhile.
            return connection
        paths = filter(None, [str(Path(zimage.__file__).parent.parent), os.environ.get("PYTHONPATH")])
        with log.open("wb") as errors:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "zimage.cli.warm.host"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,
                creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
            )
        assert process.stdout
        with process.stdout:
            process.stdout.readline()  # It writes a line once it listens.
        if connection := contact.connect():
            return connection
    raise ZImageError(f"the warm process did not start; see {log}, or leave out --keep-warm")
