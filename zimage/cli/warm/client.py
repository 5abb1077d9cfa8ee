"""The command's side. It imports neither torch nor the parser."""

import os
import re
import shutil
import stat
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from zimage import files
from zimage.cli.warm import contact
from zimage.errors import ZImageError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MAX_ATTEMPTS = 20
# A path in /dev or /proc, by itself or after a flag, "=" or ",". /dev/shm holds ordinary files.
OWN_FILE = re.compile(r"(^(-\w)?|[=,])/(dev(?!/shm/)|proc)/")
LOST = "error: the warm process ended during this command; run the command again"


class Work(Protocol):
    @property
    def minutes(self) -> float: ...

    @property
    def on_ray(self) -> bool: ...

    @property
    def quiet(self) -> bool: ...

    def run_here(self) -> None: ...


def hand_over(arguments: list[str]) -> int | None:
    """Has a warm process parse and run `generate`. Returns the exit status, or None if none took it."""
    if any(map(_names_a_stream, arguments)) or not (connection := contact.connect()):
        return None
    kind, status = _converse(connection, {"question": "arguments", "arguments": arguments} | _surroundings())
    return status if kind == "exit" else None


def run(work: Work) -> int:
    """Runs parsed work in the warm process, if there is one or one is asked for. Returns the exit status."""
    import pickle

    if work.on_ray:
        ask("give way")
    for _ in range(MAX_ATTEMPTS):
        connection = None if work.on_ray else contact.connect() or (_start() if work.minutes else None)
        if connection is None:
            work.run_here()
            return 0
        message = {"question": "work", "work": pickle.dumps(work), "quiet": work.quiet}
        kind, status = _converse(connection, message | _surroundings())
        if kind == "exit":
            return int(status)
    raise ZImageError("the warm process keeps giving way to other commands; try again without --keep-warm")


def ask(question: str) -> str | None:
    """Sends "status", "stop" or "give way", and returns the process's description of itself, if there is one."""
    if connection := contact.connect():
        kind, description = _converse(connection, {"question": question})
        return description if kind == "answer" else None
    return None


def _converse(connection: "Connection", message: contact.Message) -> tuple[str, Any]:
    """Prints the process's output, and returns its last pair. A process that ends before it begins has declined."""
    has_begun = is_interrupted = False
    with connection:
        try:
            connection.send(message)
        except OSError:
            return "declined", None
        while True:
            try:
                kind, value = connection.recv()
                if kind == "stdout":
                    files.write_result(sys.stdout.buffer if isinstance(value, bytes) else sys.stdout, value)
                elif kind == "stderr":
                    print(value, end="", file=sys.stderr, flush=True)
                elif kind == "begun":
                    has_begun = True
                else:
                    return kind, value
            except KeyboardInterrupt:
                if is_interrupted or not has_begun:
                    raise
                is_interrupted = True
                connection.send("interrupt")  # It still saves and names the pictures that are finished.
            except (EOFError, OSError):
                if not has_begun:
                    return "declined", None
                print(LOST, file=sys.stderr)
                return "exit", 1


def _names_a_stream(argument: str) -> bool:
    """A file such as /dev/stdin is this process's own, and a pipe can be read only once."""
    if OWN_FILE.search(argument):
        return True
    try:
        return stat.S_ISFIFO(Path(argument.rpartition("=")[2]).stat().st_mode)
    except (OSError, ValueError):
        return False


def _surroundings() -> contact.Message:
    """Returns what the warm process must know to act as this command would."""
    umask = os.umask(0o077)
    os.umask(umask)
    return {
        "installation": contact.installation(),
        "variables": dict(os.environ),
        "folder": str(Path.cwd()),
        "umask": umask,
        "columns": shutil.get_terminal_size().columns,
        "is_terminal": {"stdout": sys.stdout.isatty(), "stderr": sys.stderr.isatty()},
        "encoding": sys.stderr.encoding,
    }


def _start() -> "Connection":
    import subprocess

    from filelock import FileLock

    folder = contact.folder()
    with files.writing(folder):
        folder.mkdir(0o700, exist_ok=True)
    if not contact.is_private():
        raise ZImageError(f"{folder} is not a folder of yours alone; have it removed, or leave out --keep-warm")
    with FileLock(folder / "start.lock"):
        if connection := contact.connect():  # Another command has started it meanwhile.
            return connection
        paths = filter(None, [str(Path(files.__file__).parent.parent), os.environ.get("PYTHONPATH")])
        with (folder / "log").open("wb") as errors:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "zimage.cli.warm.host"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        assert process.stdout
        with process.stdout:
            process.stdout.readline()  # It writes a line once it listens.
        if connection := contact.connect():
            return connection
    raise ZImageError(f"the warm process did not start; see {folder / 'log'}, or leave out --keep-warm")
