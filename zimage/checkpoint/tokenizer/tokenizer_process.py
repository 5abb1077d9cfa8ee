"""A tokenizer in another process. Reading Qwen's file in this one would stall every Python thread for 0.6 s."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

from zimage.checkpoint.tokenizer import tokenizer_file


class TokenizerProcess:
    """It ends when this object is dropped, or when this process ends."""

    def __init__(self, path: Path) -> None:
        command = [sys.executable, "-P", tokenizer_file.__file__, str(path)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.owner, self.lock = os.getpid(), threading.Lock()
        self.stop = weakref.finalize(self, _stop, self.process, self.owner)
        self.stop.atexit = False

    def tokenize(self, prompt: str) -> list[int] | None:
        """Returns None if the process has failed, or belongs to the process that this one was forked from."""
        if self.owner != os.getpid():
            return None
        with self.lock:
            reply = b""
            try:
                if self.stop.alive:
                    reply = self._ask(prompt)
            finally:
                if not reply.endswith(b"\n"):  # After Ctrl-C, the late reply would be taken for the next prompt's.
                    self.stop()
            return json.loads(reply) if self.stop.alive else None

    def _ask(self, prompt: str) -> bytes:
        assert self.process.stdin
        assert self.process.stdout
        try:
            self.process.stdin.write(f"{json.dumps(prompt)}\n".encode())
            self.process.stdin.flush()
            return self.process.stdout.readline()
        except OSError:
            return b""


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        process.kill()
        with contextlib.suppress(OSError), process:  # Leaving the block closes its pipes, and waits for it.
            pass
