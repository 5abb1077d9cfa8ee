"""What has changed on the server since a tab last asked. Every tab follows this, so they all show the same."""

import asyncio
import contextlib
import secrets
from collections import deque
from typing import NamedTuple

# A tab is answered this often even if nothing has changed, so that it can tell when the server has frozen.
WAIT_SECONDS = 2
# A tab that has missed more than this lists the gallery again.
REMEMBERED_PICTURES = 256


class PictureChange(NamedTuple):
    name: str
    is_from_queue: bool = False
    notices: tuple[str, ...] = ()


class Changes:
    """Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self.run = secrets.token_hex(8)
        """It differs at each start, since the count then starts again."""
        self.count = 0
        self._pictures: deque[tuple[int, PictureChange]] = deque()
        self._forgotten = 0
        self._next = asyncio.Event()

    def announce(self, picture: PictureChange | None = None) -> None:
        """With no picture, it is the queue that has changed."""
        self.count += 1
        if picture:
            self._pictures.append((self.count, picture))
        if len(self._pictures) > REMEMBERED_PICTURES:
            self._forgotten, _ = self._pictures.popleft()
        self._next.set()
        self._next = asyncio.Event()

    async def since(self, run: str, count: int) -> list[PictureChange] | None:
        """Waits for a change, and returns the pictures that have changed, or None if that is no longer known."""
        if (run, count) == (self.run, self.count):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    await self._next.wait()
        if run != self.run or count < self._forgotten:
            return None
        return [picture for at, picture in self._pictures if at > count]
