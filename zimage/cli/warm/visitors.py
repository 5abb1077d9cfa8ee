"""The warm process's end of a connection. Nothing here waits for a command, which Ctrl-Z may have suspended."""

import contextlib
import io
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from zimage.cli.warm.contact import Message

OUTPUT_KINDS = ("stdout", "stderr", "begun")


class Visitor:
    """A command that has sent its message. A thread of its own carries the replies."""

    def __init__(self, connection: Connection, message: Message) -> None:
        self.connection, self.message = connection, message
        self.has_given_up = False
        self._replies = queue.SimpleQueue[tuple[str, Any]]()
        self._sender = threading.Thread(target=self._send_replies, daemon=True)
        self._sender.start()

    def reply(self, kind: str, value: Any = None) -> None:
        self._replies.put((kind, value))

    def wait_for_interruption(self) -> None:
        """After its message a command says only "interrupt". Its death means the same."""
        with contextlib.suppress(OSError, EOFError):
            self.connection.recv()
        self.has_given_up = True

    def wait_for_delivery(self, seconds: float) -> None:
        self._sender.join(seconds)

    def _send_replies(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                kind, value = self._replies.get()
                self.connection.send((kind, value))
                if kind not in OUTPUT_KINDS:
                    return


class Output(io.TextIOBase):
    """It stands for stdout or stderr throughout, since libraries keep the stream that they first saw."""

    def __init__(self, name: str, current: Callable[[], Visitor | None]) -> None:
        self.name, self.current = name, current

    @property
    def encoding(self) -> str:  # type: ignore[override]
        visitor = self.current()
        return visitor.message["encoding"] if visitor else "utf-8"

    def isatty(self) -> bool:
        visitor = self.current()
        return bool(visitor and visitor.message["is_terminal"][self.name])

    @property
    def buffer(self) -> "Output":
        return self

    def write(self, text: str | bytes) -> int:
        if visitor := self.current():
            visitor.reply(self.name, text)
        return len(text)
