"""The pictures and LoRAs that a request carries."""

import base64
import functools
import hashlib
import io
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from zimage.errors import InputError
from zimage.files import home_expanded
from zimage.request.kinds import NUMBER, Kind, Number

if TYPE_CHECKING:
    from PIL import Image

MAX_IMAGE_BYTES = 1 << 30
LORA_STRENGTH = Number(-100, 100, "try 1")
# AUTOMATIC1111's `<lora:name:strength>` in a prompt.
LORA_TAG = re.compile(r" ?<(?:lora|lyco):([^:<>]{1,300})(?::([^<>]{0,60}))?>", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class InputImage:
    """A photo, a mask or a control image. In a queue it is only its file's bytes, which are far smaller."""

    digest: str | None
    """The hash of the file, if there is one."""
    name: str = ""
    data: bytes | None = field(default=None, repr=False)
    pixels: "Image.Image | None" = field(default=None, repr=False)
    """RGB. A mask is grey, or RGBA if it has a clear part, until it has been read for what it marks."""
    alpha: "Image.Image | None" = field(default=None, repr=False)
    """A photo's transparency, which its pixels no longer have. It shows that a mask is this photo's cut-out."""

    @staticmethod
    def from_bytes(data: bytes, name: str = "") -> "InputImage":
        return InputImage(hashlib.sha256(data).hexdigest(), name, data)

    @staticmethod
    def from_file(path: str | Path) -> "InputImage":
        path = home_expanded(path)
        try:
            if path.stat().st_size > MAX_IMAGE_BYTES:
                raise InputError(f"{path} is larger than {MAX_IMAGE_BYTES >> 30} GiB; give a smaller picture")
            return InputImage.from_bytes(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error

    @staticmethod
    def lazily(path: Path) -> "InputImage":
        """Returns a picture that is read again whenever it is needed."""
        return InputImage(InputImage.from_file(path).digest, str(path))

    def loaded(self) -> "InputImage":
        return self if self.data is not None or self.pixels else InputImage.from_file(self.name)

    @functools.cached_property
    def sha256(self) -> str:
        return self.digest or hashlib.sha256(self.image.tobytes()).hexdigest()

    def compute_hash(self) -> None:
        """Hashing a large photo's pixels takes a while, so another thread may do it before the record needs it."""
        _ = self.sha256

    @functools.cached_property
    def white_box(self) -> tuple[int, int, int, int] | None:
        """The box around what a mask marks, if it marks anything."""
        # Most of a large mask is black, and that is the quickest part to rule out.
        outer = self.image.getbbox()
        inner = outer and self.image.crop(outer).point(lambda value: 255 * (value >= 128)).getbbox()
        if not (outer and inner):
            return None
        return outer[0] + inner[0], outer[1] + inner[1], outer[0] + inner[2], outer[1] + inner[3]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InputImage) and self.sha256 == other.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)

    @property
    def image(self) -> "Image.Image":
        assert self.pixels, "the request has not been resolved"
        return self.pixels


class ImageKind(Kind):
    metavar = "FILE"
    is_plain = False

    def parse(self, name: str, typed: Any) -> InputImage:
        return InputImage.from_file(typed)

    def to_json(self, value: InputImage) -> dict[str, str]:
        if (data := value.loaded().data) is None:
            value.image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            data = buffer.getvalue()
        return {"sha256": value.sha256, "name": value.name, "data": base64.b64encode(data).decode()}

    def from_json(self, value: dict[str, str]) -> InputImage:
        return InputImage(value["sha256"], value["name"], base64.b64decode(value["data"]))


class LoadedLora(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def sha256(self) -> str: ...


@dataclass(frozen=True)
class InputLora:
    source: Path | LoadedLora
    strength: float | None = None

    @property
    def names(self) -> tuple[str, str]:
        return self.source.name, Path(self.source.name).stem

    @property
    def loaded(self) -> LoadedLora:
        assert not isinstance(self.source, Path), "the request has not been resolved"
        return self.source


class LorasKind(Kind):
    metavar = "FILE[:STRENGTH]"
    is_plain = False
    repeats = True

    def check(self, name: str, value: Any) -> tuple[InputLora, ...]:
        return tuple(
            lora
            if lora.strength is None
            else replace(lora, strength=LORA_STRENGTH.check("the strength", lora.strength))
            for lora in value
        )

    def parse(self, name: str, typed: Any) -> tuple[InputLora, ...]:
        return tuple(parse_lora(text) for text in typed if text != "none")

    def to_json(self, value: tuple[InputLora, ...]) -> list[dict[str, Any]]:
        files = [lora.source for lora in value if isinstance(lora.source, Path)]
        if len(files) < len(value):
            raise InputError("a LoRA that is only in memory cannot go to another process; name its file")
        pairs = zip(files, value, strict=True)
        return [{"file": str(file.absolute()), "strength": lora.strength} for file, lora in pairs]

    def from_json(self, value: list[dict[str, Any]]) -> tuple[InputLora, ...]:
        return tuple(InputLora(Path(lora["file"]), lora["strength"]) for lora in value)


def parse_lora(text: str, folder: Path = Path()) -> InputLora:
    """What follows the last colon is a strength only if the whole is no file, so drive letters are safe."""
    name, _, ending = text.rpartition(":")
    whole = home_expanded(text)
    named = home_expanded(name)
    whole, named = (folder / path if os.path.exists(folder / path) else path for path in (whole, named))
    if os.path.exists(whole):
        return InputLora(whole)
    if name and (os.path.exists(named) or NUMBER.fullmatch(ending.strip())):
        return InputLora(named, LORA_STRENGTH.parse("the strength", ending))
    return InputLora(whole)  # It may be a name in the models folder.
