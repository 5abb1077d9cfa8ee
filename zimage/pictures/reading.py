"""Pictures that users give, as 8-bit RGB the right way up. It needs no torch, so a bad one is refused at once."""

import hashlib
import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, ImageOps

from zimage.errors import InputError
from zimage.request.request import LARGEST_SIZE, SIZE_MULTIPLE

FORMATS = ("PNG", "JPEG", "WEBP")
MOST_PIXELS = 150_000_000
LANCZOS = Image.Resampling.LANCZOS


@dataclass(frozen=True)
class Photo:
    image: Image.Image
    name: str
    sha256: str
    """Of the file or, with none, of the pixels."""

    @staticmethod
    def of(image: Image.Image, data: bytes | None = None) -> "Photo":
        return Photo(image, "", hashlib.sha256(image.tobytes() if data is None else data).hexdigest())


@dataclass(frozen=True)
class Photos:
    """What a picture is drawn from, beside its prompt."""

    init_image: Photo | None = None
    mask: Photo | None = None
    control_image: Photo | None = None

    def __post_init__(self) -> None:
        if self.mask is None:
            return
        if self.init_image is None:
            raise InputError("a mask needs the picture that it is for; give that with --init-image, or as `image`")
        (width, height), (across, down) = self.init_image.image.size, self.mask.image.size
        if abs(math.log(width * down / (height * across))) > 0.03:
            raise InputError(f"the mask is {across}x{down}, but the picture is {width}x{height}; give one of its shape")

    def sized(self, photo: Photo, width: int, height: int) -> Image.Image:
        """Cropped to the shape; but a masked edit goes back into the whole photo, so there it is stretched."""
        own_width, own_height = photo.image.size
        if self.mask or abs(own_width * height - own_height * width) <= SIZE_MULTIPLE * max(photo.image.size):
            return photo.image.resize((width, height), LANCZOS)
        return ImageOps.fit(photo.image, (width, height), LANCZOS)


NO_PHOTOS = Photos()


def open_image(file: Path | BinaryIO, name: object, most_pixels: int = MOST_PIXELS) -> Image.Image:
    too_large = InputError(f"{name} has more than {most_pixels / 1e6:g} megapixels; make it smaller")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > most_pixels:
                raise too_large
            image.load()
            return image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG or WebP picture; save it as one") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def open_photo(source: Any, background: str = "white") -> Photo | None:
    """From a path, a PIL picture, or values from 0 to 1: an array [height, width, 3] or a tensor [3, height, width]."""
    if source is None or isinstance(source, Photo):
        return source
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        image = open_image(path, path)
        return Photo(as_rgb(image, background), path.name, file_hash(path))
    image = as_rgb(source if isinstance(source, Image.Image) else _from_values(source), background)
    return Photo.of(image)


def open_mask(source: Any) -> Photo | None:
    """White is repainted. Strokes on a transparent layer count as on black."""
    photo = open_photo(source, "black")
    if photo is None:
        return None
    grey = photo.image.convert("L")
    if not any(grey.histogram()[128:]):
        raise InputError(
            f"the mask {photo.name} has no white, so it would change nothing; paint the part to redraw white"
        )
    return Photo(grey, photo.name, photo.sha256)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def as_rgb(image: Image.Image, background: str = "white") -> Image.Image:
    """An RGB picture keeps its values and its colour profile. Nothing else of the file's metadata goes on."""
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of damaged EXIF, and does without it.
        image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        from PIL import ImageCms

        try:
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )  # type: ignore[arg-type]
        except ImageCms.PyCMSError as error:
            raise InputError(f"the picture's CMYK profile cannot be used ({error}); save it as RGB") from error
        profile = None
    if image.mode.startswith("I"):  # Sixteen bits of grey, which `convert` would clip.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    keeps_profile = profile and image.mode in ("RGB", "RGBA", "P")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {"icc_profile": profile} if keeps_profile else {}
    return image


def _from_values(values: Any) -> Image.Image:
    import numpy as np

    if hasattr(values, "movedim"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
        values = (values.movedim(-3, -1) if values.ndim > 2 else values).numpy()
    array = np.asarray(values)
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    shaped = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    if not shaped or not (
        array.dtype == np.uint8 or (array.dtype.kind in "fb" and 0 <= array.min() <= array.max() <= 1)
    ):
        raise InputError(
            f"a picture of {list(array.shape)} {array.dtype} is not one of values from 0 to 1; give a PIL one"
        )
    return Image.fromarray(array if array.dtype == np.uint8 else (array * 255.0).round().astype(np.uint8))


def working_size(size: tuple[int, int], width: int | None, height: int | None, most_pixels: int) -> tuple[int, int]:
    """What is not given follows the photo's shape. With neither, it is shrunk to `most_pixels`, but never enlarged."""
    fitting = min(1, math.sqrt(most_pixels / math.prod(size)), LARGEST_SIZE / max(size))
    scale = width / size[0] if width else height / size[1] if height else fitting
    across, down = (max(1, int(side * scale / SIZE_MULTIPLE + 1e-6)) * SIZE_MULTIPLE for side in size)
    return width or across, height or down
