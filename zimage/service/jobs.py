"""What goes into a queue, and what comes out."""

from collections.abc import AsyncGenerator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from zimage.errors import ZImageError
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record
from zimage.request.request import Request
from zimage.service.limits import Limits


class Unavailable(ZImageError):
    """The job was sound, but there is no model to draw it."""


@dataclass(frozen=True, kw_only=True)
class Job:
    request: Request
    count: int = 1
    """The number of pictures, which take consecutive seeds."""
    encoding: Encoding = field(default_factory=Encoding)
    previews: int = 0
    """The number of previews that come before each picture."""
    enlarge_previews: bool = True
    """Otherwise they have the latent's size, which is far quicker to encode."""
    preview_gap: float = 0
    """A preview is left out if it would come within so many seconds of the start, or of the last one."""
    progress: bool = False
    """Whether each step is reported."""
    limits: Limits | None = None


@dataclass(frozen=True, kw_only=True)
class EncodedPicture:
    data: bytes
    size: tuple[int, int]
    preview_index: int | None = None
    record: Record | None = None
    """A preview has none."""
    seconds: float = 0
    prompt_tokens: int = 0
    notices: tuple[str, ...] = ()
    """A sentence for each setting that had no effect."""


class Progress(NamedTuple):
    picture: int
    step: int
    steps: int


class ModelFacts(NamedTuple):
    default_size: int
    default_steps: int
    variant: str
    has_control_net: bool
    is_demo: bool


class Backend(Protocol):
    @property
    def loading(self) -> Future[ModelFacts]: ...

    async def check(self, job: Job) -> tuple[str, ...]:
        """Refuses a job that cannot be drawn, and returns its notices. Until the model is loaded, every job passes."""

    def draw(self, job: Job) -> AsyncGenerator[EncodedPicture | Progress, None]:
        """Closing the generator cancels what is not yet drawn."""

    def close(self) -> None: ...
