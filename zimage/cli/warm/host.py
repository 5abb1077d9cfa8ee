"""The warm process. Its main thread runs one command at a time, so Ctrl-C reaches the work as in any command."""

import _thread
import contextlib
import functools
import io
import os
import pickle
import queue
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from typing import TYPE_CHECKING, Any

import typer

from zimage import notices
from zimage.cli import options
from zimage.cli.announcing import introduce
from zimage.cli.generate import generate
from zimage.cli.runs import Drawing
from zimage.cli.warm import contact
from zimage.cli.warm.held import HeldModel, model_variables
from zimage.cli.warm.visitors import Output, Visitor
from zimage.errors import KernelError, ZImageError
from zimage.request.model import ModelSpec

if TYPE_CHECKING:
    from zimage.engine import Engine

FIRST_COMMAND_SECONDS = 30
# At its end the process gives a suspended command no longer than this to take its replies.
DELIVERY_SECONDS = 2
INTERRUPTED = 128 + signal.SIGINT


class Host:
    def __init__(self) -> None:
        self.key = secrets.token_bytes(contact.KEY_BYTES)
        self.variables = model_variables(os.environ)
        self.waiting = queue.SimpleQueue[Visitor]()
        self.current: Visitor | None = None
        self.held: HeldModel | None = None
        self.seconds: float = FIRST_COMMAND_SECONDS
        self.idle_since = time.monotonic()
        self.is_interruptible = self.is_stopping = False

    def serve(self) -> None:
        self._listen()
        # These hear from the process only once it has freed its memory.
        last_replies: list[tuple[Visitor, str, Any]] = []
        served = None
        try:
            while not last_replies:
                os.chdir(contact.folder().anchor)  # No folder of the user's is kept busy.
                visitor = self.waiting.get(timeout=max(0, self.idle_since + self.seconds - time.monotonic()))
                kind, value, can_go_on = self._attend(visitor)
                if can_go_on:
                    visitor.reply(kind, value)
                    served = visitor
                else:
                    last_replies.append((visitor, kind, value))
        except queue.Empty:
            pass
        finally:
            if self.held:
                self.held.engine.unload()
            contact.withdraw()
        while not self.waiting.empty():
            last_replies.append((self.waiting.get(), "answer", self._description()))
        for visitor, kind, value in last_replies:
            visitor.reply(kind, value)
        for each in filter(None, [served, *(visitor for visitor, _, _ in last_replies)]):
            each.wait_for_delivery(DELIVERY_SECONDS)

    def _listen(self) -> None:
        listener = Listener(contact.new_address(), backlog=64)
        signal.signal(signal.SIGINT, self._on_interrupt)
        contact.publish(listener.address, self.key)
        print("listening", flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        sys.stdin = None  # Reading it is then an error, so a command that needs its stdin parses its own arguments.
        sys.stdout, sys.stderr = Output("stdout", lambda: self.current), Output("stderr", lambda: self.current)

        def accept() -> None:
            while True:
                with contextlib.suppress(OSError):
                    threading.Thread(target=self._receive, args=[listener.accept()], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()

    def _receive(self, connection: Connection) -> None:
        """Runs on a thread for each connection, so that a suspended command holds up no other."""
        try:
            deliver_challenge(connection, self.key)
            answer_challenge(connection, self.key)
            visitor = Visitor(connection, connection.recv())
        except (OSError, EOFError, AuthenticationError):
            return
        question = visitor.message["question"]
        if question == "status":
            return visitor.reply("answer", f"{self._description()}, {self._state()}")
        if question == "arguments" and self.current:  # Its own parser can find any mistake while it waits.
            return visitor.reply("declined")
        if question == "stop":
            self.is_stopping = True
            self._interrupt()
        elif self.current and not visitor.message.get("quiet"):
            waiting = f"waiting for {self._description()}, which another command is using; `zimage stop` ends it\n"
            visitor.reply("stderr", notices.printable(waiting))
        self.waiting.put(visitor)
        visitor.wait_for_interruption()
        if self.current is visitor:
            self._interrupt()

    def _description(self) -> str:
        return f"{self.held.name if self.held else 'no model yet'} in process {os.getpid()}"

    def _state(self) -> str:
        left = self.idle_since + self.seconds - time.monotonic()
        return "drawing" if self.current else f"for {left / 60:.1f} more minutes"

    def _attend(self, visitor: Visitor) -> tuple[str, Any, bool]:
        """Returns the last reply's kind and value, and whether the process can go on to another command."""
        message = visitor.message
        gives_way = "answer", self._description(), False
        if self.is_stopping or message["question"] not in ("arguments", "work"):
            return gives_way
        if visitor.has_given_up:
            return "declined", None, True
        drawing, said = self._drawing_of(message)
        if drawing is None:
            return ("declined", None, True) if message["question"] == "arguments" else gives_way
        visitor.reply("begun")
        visitor.reply("stderr", said)
        self.current = visitor
        self.seconds = 60 * drawing.minutes or self.seconds
        status, is_sound = self._draw(drawing, visitor)
        self.current, self.idle_since = None, time.monotonic()
        return "exit", status, is_sound and self.held is not None

    def _drawing_of(self, message: contact.Message) -> tuple[Drawing | None, str]:
        """Returns the command's work, if this process can do it, and what the parser printed on the way."""
        if message["installation"] != contact.installation() or model_variables(message["variables"]) != self.variables:
            return None, ""
        said = io.StringIO()
        notices.start_command()
        try:
            os.chdir(message["folder"])
            os.umask(message["umask"])
            if message["question"] == "work":
                drawing = pickle.loads(message["work"])
            else:
                with _environment(message["variables"]), contextlib.redirect_stderr(said):
                    drawing = _parser().main(message["arguments"], "zimage generate", standalone_mode=False)
        except Exception:  # The command meets the same error by itself, and reports it as usual.
            return None, ""
        if not isinstance(drawing, Drawing) or drawing.on_ray or (self.held and not self.held.can_serve(drawing.spec)):
            return None, ""
        return drawing, said.getvalue()

    def _draw(self, drawing: Drawing, visitor: Visitor) -> tuple[int, bool]:
        """Returns the command's exit status, and whether the process is still sound."""
        os.environ |= {"COLUMNS": str(visitor.message["columns"]), "LINES": "24"}
        try:
            try:
                self.is_interruptible = True
                if self.is_stopping or visitor.has_given_up:  # That was too early to interrupt anything.
                    raise KeyboardInterrupt
                drawing.run(functools.partial(self._open, drawing.spec))
            finally:
                self.is_interruptible = False
        except KeyboardInterrupt:
            if self.is_stopping:
                notices.tell("error: `zimage stop` ended the warm process during this command")
            return INTERRUPTED, True
        except ZImageError as error:
            notices.tell(f"error: {error}")
            return error.exit_status, not isinstance(error, KernelError)
        except Exception:
            traceback.print_exc()
            return 1, False
        return 0, True

    def _open(self, spec: ModelSpec) -> "Engine":
        if self.held:
            self.held.follow(spec)
            self.held.engine.tell_assumptions()
        else:
            self.held = HeldModel(spec)
        introduce(spec)
        return self.held.engine

    def _interrupt(self) -> None:
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:  # A real signal also ends a wait.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_interrupt(self, *_: object) -> None:
        if self.is_interruptible:
            self.is_interruptible = False
            raise KeyboardInterrupt


@functools.cache
def _parser() -> Any:
    app = options.make_typer(add_completion=False)
    app.command(cls=options.GroupedCommand)(generate)
    return typer.main.get_command(app)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """The command's variables give its defaults, and the place of its config file."""
    own = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(own)


if __name__ == "__main__":
    Host().serve()
