"""Pictures that users give, as 8-bit RGB the right way up."""

import contextlib
import importlib.util
import io
import math
import struct
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, cast

from PIL import ExifTags, Image

from zimage.errors import InputError
from zimage.request.inputs import InputImage
from zimage.request.request import Request

CONTAINERS = ("PNG", "JPEG", "WEBP", "AVIF")
# A HEIC photo, such as an iPhone's, has one of these after its first four bytes.
HEIC_MARKS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftyphevc")
MAX_PIXELS = 150_000_000
# This is JPEG's own limit. Resizing takes memory for every row, so a thin picture costs far more than its pixels.
MAX_SIDE = 65_535
# The shapes of a mask and its photo may differ by this ratio, since each may have been rounded.
SHAPE_TOLERANCE = 0.03
# Pillow's own `exif_transpose` copies every picture, and fails on EXIF that it cannot write back.
EXIF_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(file: Path | BinaryIO, name: object, max_pixels: int = MAX_PIXELS) -> Image.Image:
    too_large = InputError(f"{name} has more than {max_pixels / 1e6:g} megapixels; make it smaller")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _open_any(file, name)
            if image.width * image.height > max_pixels:
                raise too_large
            if max(image.size) > MAX_SIDE:
                raise InputError(
                    f"{name} is {image.width}x{image.height}, and a side may be at most {MAX_SIDE:,} pixels; crop it"
                )
            image.load()
            return image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG, WebP, AVIF or HEIC picture; save it as one") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _open_any(file: Path | BinaryIO, name: object) -> Image.Image:
    try:
        return Image.open(file, formats=CONTAINERS)
    except Image.UnidentifiedImageError:
        with file.open("rb") if isinstance(file, Path) else contextlib.nullcontext(file) as stream:
            stream.seek(4)
            if stream.read(8) not in HEIC_MARKS:
                raise
    if not importlib.util.find_spec("pillow_heif"):
        raise InputError(f"{name} is a HEIC photo; install zimage with the extra [heic], or save it as a JPEG")
    importlib.import_module("pillow_heif").register_heif_opener()
    return Image.open(file, formats=["HEIF"])


def exif_of(image: Image.Image) -> Image.Exif:
    """Damaged EXIF counts as none, as it does in any viewer."""
    try:
        with warnings.catch_warnings(action="ignore"):
            exif = image.getexif()
            exif.get_ifd(ExifTags.IFD.Exif)  # Pillow reads this part only when it is asked for, and then keeps it.
            return exif
    except (OSError, ValueError, SyntaxError, struct.error):
        return Image.Exif()


def upright(image: Image.Image) -> Image.Image:
    turn = EXIF_TURNS.get(exif_of(image).get(ExifTags.Base.Orientation))
    return image if turn is None else image.transpose(turn)


def decode_images(request: Request) -> Request:
    """Returns the request with the pixels of each of its pictures."""
    decoded: dict[str, Any] = {name: decode(name, image) for name, image in request.images.items()}
    if {"init_image", "mask"} <= decoded.keys():
        (width, height), (across, down) = decoded["init_image"].image.size, decoded["mask"].image.size
        if abs(math.log(width * down / (height * across))) > SHAPE_TOLERANCE:
            raise InputError(f"the mask is {across}x{down}, but the picture is {width}x{height}; give one of its shape")
    return replace(request, **decoded) if decoded else request


def check_mask(request: Request) -> None:
    """Refuses a decoded mask whose meaning is in doubt, as `Engine.prepare` would, but with no need of a model."""
    if request.mask and request.init_image:
        from zimage.pictures.mask_marks import read_mask  # NumPy is slow to import.

        read_mask(request.mask, request.init_image, request.mask_marks)


def decode(setting: str, image: InputImage, max_pixels: int = MAX_PIXELS) -> InputImage:
    image = image.loaded()
    if image.data is None or image.pixels:
        return image
    return _with_pixels(setting, image, open_image(io.BytesIO(image.data), image.name or f"`{setting}`", max_pixels))


def from_python(setting: str, source: Any) -> InputImage:
    """Takes a path, a PIL picture, or values from 0 to 1: an array [height, width, 3], a tensor [3, height, width]."""
    if isinstance(source, str | Path):
        return decode(setting, InputImage.from_file(source))
    image = source if isinstance(source, Image.Image) else _from_values(source)
    return _with_pixels(setting, InputImage(None), image)


def _with_pixels(setting: str, target: InputImage, image: Image.Image) -> InputImage:
    layer = _clear_layer(image)
    if setting == "mask":
        return replace(target, pixels=layer or _in_eight_bits(upright(image)).convert("L"))
    return replace(target, pixels=as_rgb(image), alpha=layer.getchannel("A") if layer else None)


def _clear_layer(image: Image.Image) -> Image.Image | None:
    """Returns the picture as RGBA, if any of it is more than half transparent."""
    if not image.has_transparency_data:
        return None
    layer = _in_eight_bits(upright(image)).convert("RGBA")
    return layer if cast(int, layer.getchannel("A").getextrema()[0]) < 128 else None


def as_rgb(image: Image.Image) -> Image.Image:
    """An RGB picture keeps its values and its colour profile. The result may be `image` itself, so do not change it."""
    image = upright(image)
    if image.mode == "RGB" and not image.has_transparency_data:
        image.load()  # Several threads will read it.
        return image
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        image = _cmyk_to_srgb(image, profile)
        profile = None
    image = _in_eight_bits(image)
    keeps_profile = profile and image.mode in ("RGB", "RGBA", "P")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {"icc_profile": profile} if keeps_profile else {}
    return image


def _in_eight_bits(image: Image.Image) -> Image.Image:
    if not image.mode.startswith("I"):
        return image
    # This is sixteen bits of grey, which `convert` would clip.
    return image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")


def _cmyk_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    except ImageCms.PyCMSError as error:
        raise InputError(f"the picture's CMYK profile cannot be used ({error}); save it as RGB") from error


def _from_values(values: Any) -> Image.Image:
    import numpy as np

    if hasattr(values, "movedim"):
        values = values.detach().cpu()
        if values.is_floating_point():
            values = values.float()
        values = (values.movedim(-3, -1) if values.ndim > 2 else values).numpy()
    array = np.asarray(values)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    if shaped and array.dtype == np.uint8:
        return Image.fromarray(array)
    if shaped and array.dtype.kind in "fb" and 0 <= array.min() <= array.max() <= 1:
        return Image.fromarray((array * 255.0).round().astype(np.uint8))
    raise InputError(f"a picture of {list(array.shape)} {array.dtype} is not one of values from 0 to 1; give a PIL one")
