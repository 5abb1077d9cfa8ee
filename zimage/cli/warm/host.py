"""The warm process. Its main thread runs one command at a time, so Ctrl-C reaches the work as in any command."""

import _thread
import contextlib
import io
import os
import queue
import secrets
import signal
import sys
import threading
import time
import traceback
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zimage import notices
from zimage.cli.announcing import introduce
from zimage.cli.warm import contact
from zimage.errors import KernelError, ZImageError
from zimage.request.model import DEFAULT_MODEL, ModelSpec
from zimage.service.opening import open_engine

if TYPE_CHECKING:
    from zimage.engine import Engine

FIRST_COMMAND_SECONDS = 30
MODEL_SUFFIXES = (".json", ".txt", ".safetensors", ".gguf")


class Output(io.TextIOBase):
    """It stands for stdout or stderr throughout, since libraries keep the stream that they first saw."""

    def __init__(self, host: "Host", name: str) -> None:
        self.host, self.name = host, name

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.host.terminal.encoding if self.host.terminal else "utf-8"

    def isatty(self) -> bool:
        return bool(self.host.terminal and self.host.terminal.is_terminal)

    def write(self, text: str) -> int:
        self.host.send(self.name, text)
        return len(text)


class Host:
    def __init__(self) -> None:
        self.waiting = queue.SimpleQueue[tuple[Connection, contact.Identity | None]]()
        self.sending = threading.Lock()
        self.client: Connection | None = None
        self.terminal: contact.Terminal | None = None
        self.engine: Engine | None = None
        self.identity: contact.Identity | None = None
        self.name = "no model yet"
        self.versions: dict[Path, object] = {}
        self.seconds: float = FIRST_COMMAND_SECONDS
        self.idle_since = time.monotonic()
        self.interruptible = self.stopping = False

    def serve(self) -> None:
        key = secrets.token_bytes(32)
        listener = Listener(authkey=key, backlog=64)
        signal.signal(signal.SIGINT, self._on_interrupt)
        contact.publish(listener.address, key)
        print("listening", flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        sys.stdout, sys.stderr = Output(self, "stdout"), Output(self, "stderr")
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        last = None
        try:
            while not last:
                os.chdir(contact.folder().anchor)  # No folder of the user's is kept busy.
                connection, identity = self.waiting.get(timeout=self.seconds)
                if self.stopping or not self._suits(identity):
                    last = connection
                elif not self._run(connection, identity):
                    break
        except queue.Empty:
            pass
        finally:
            # Whoever asked for the memory gets it before the answer.
            if self.engine:
                self.engine.unload()
            contact.withdraw()
        if last:
            with contextlib.suppress(OSError):
                last.send(self._description())

    def send(self, kind: str, value: Any) -> None:
        with self.sending, contextlib.suppress(OSError):
            if self.client:
                self.client.send((kind, value))

    def _accept(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                connection = listener.accept()
                question, identity = connection.recv()
                if question == "status":
                    connection.send(f"{self._description()}, {self._state()}")
                    continue
                if question == "stop":
                    self.stopping = True
                    self._interrupt()
                self.waiting.put((connection, identity))

    def _description(self) -> str:
        return f"{self.name} in process {os.getpid()}"

    def _state(self) -> str:
        left = self.idle_since + self.seconds - time.monotonic()
        return "drawing" if self.client else f"for {left / 60:.1f} more minutes"

    def _suits(self, identity: contact.Identity | None) -> bool:
        if not (identity and self.identity and self.engine):
            return identity is not None
        fixed, choices = identity
        if fixed != self.identity[0] or any(_version(path) != version for path, version in self.versions.items()):
            return False
        try:
            return self.engine.can_serve(ModelSpec(**choices))
        except ZImageError:  # The command meets the same error by itself.
            return False

    def _run(self, connection: Connection, identity: contact.Identity | None) -> bool:
        """Returns whether the process is fit for another command."""
        try:
            connection.send("accepted")
            command: contact.Command = connection.recv()
        except (OSError, EOFError):  # The command gave up waiting.
            return True
        self.identity, self.terminal, self.client = identity, command.terminal, connection
        self.seconds = 60 * command.minutes if command.minutes else self.seconds
        threading.Thread(target=self._watch, args=[connection], daemon=True).start()
        kind, value = self._outcome(command)
        fit = self.engine is not None and not isinstance(value, KernelError | SystemExit)
        if not fit:
            contact.withdraw()
        self.idle_since = time.monotonic()
        with self.sending, contextlib.suppress(OSError):
            self.client = None
            connection.send((kind, value))
        return fit

    def _outcome(self, command: contact.Command) -> tuple[str, Any]:
        try:
            try:
                self.interruptible = True
                notices.start_command()
                os.chdir(command.terminal.folder)
                os.umask(command.terminal.umask)
                os.environ |= {"COLUMNS": str(command.terminal.columns), "LINES": "24"}
                return "result", command.work(lambda: self._open(command.spec))
            finally:
                self.interruptible = False
        except KeyboardInterrupt:
            return "error", KeyboardInterrupt()
        except ZImageError as error:
            return "error", type(error)(str(error))
        except Exception:
            traceback.print_exc()
            return "error", SystemExit(1)

    def _open(self, spec: ModelSpec) -> "Engine":
        if not self.engine:
            # Later commands come from other folders.
            spec = ModelSpec.from_json(spec.to_json())
            engine = open_engine(spec)
            self.versions = {path: _version(path) for path in _files_of(engine, spec)}
            self.name = str(spec.diffusion_model or spec.model or DEFAULT_MODEL)
            self.engine = engine
        else:
            self.engine.tell_assumptions()
        introduce(spec)
        return self.engine

    def _watch(self, connection: Connection) -> None:
        """A command says only "interrupt". If it dies, its work stops too."""
        with contextlib.suppress(OSError, EOFError):
            connection.recv()
        if self.client is connection:
            self._interrupt()

    def _interrupt(self) -> None:
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:  # A real signal also ends a wait.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_interrupt(self, *_: object) -> None:
        if self.interruptible:
            self.interruptible = False
            raise KeyboardInterrupt


def _files_of(engine: "Engine", spec: ModelSpec) -> set[Path]:
    """Returns the weights' files, what lies in a model's folder, and the hub's record of its branches."""
    paths = engine.weight_files()
    paths |= {
        ref for path in paths for up in path.parents if up.name == "snapshots" for ref in up.parent.glob("refs/*")
    }
    for name, value in spec.given().items():
        if not spec.settings()[name].kind.is_plain and (named := Path(value)).is_absolute():
            inside = [*named.glob("*"), *named.glob("*/*")]
            paths |= {named.absolute()} if named.is_file() else {p for p in inside if p.suffix in MODEL_SUFFIXES}
    return paths


def _version(path: Path) -> object:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino
    return None


if __name__ == "__main__":
    Host().serve()
