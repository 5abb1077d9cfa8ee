"""Writes an RGB PNG on several threads. Pillow takes one, and longer than a fifth of drawing the picture."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, PngImagePlugin

from zimage.pictures.threads import in_parallel

STRIP_BYTES = 1 << 18
AVERAGE_FILTER = 3
ZLIB_HEADER = b"\x78\x01"
LAST_BLOCK = b"\x03\x00"


def encode_png(
    picture: Image.Image, text: PngImagePlugin.PngInfo | None, profile: bytes | None, threads: bool
) -> bytes:
    """The strips depend only on the picture's size, so the bytes are the same on any number of threads."""
    width, height = picture.size
    step = max(1, STRIP_BYTES // (3 * width))
    each = in_parallel if threads else map
    strips = list(each(lambda top: _strip(picture, top, min(top + step, height)), range(0, height, step)))
    checksum = 1
    for rows, _ in strips:
        checksum = zlib.adler32(rows, checksum)
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))]
    if profile:
        chunks.append((b"iCCP", b"ICC Profile\0\0" + zlib.compress(profile)))
    chunks += [(kind, data) for kind, data, _ in (text.chunks if text else [])]
    stream = b"".join([ZLIB_HEADER, *(deflated for _, deflated in strips), LAST_BLOCK, struct.pack(">I", checksum)])
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    for kind, data in [*chunks, (b"IDAT", stream), (b"IEND", b"")]:
        PngImagePlugin.putchunk(file, kind, data)
    return file.getvalue()


def _strip(picture: Image.Image, top: int, bottom: int) -> tuple[memoryview, bytes]:
    """Returns the filtered rows, and those deflated so that the next strip's can follow."""
    # Beyond the picture a crop is black, which is just what the filter expects there.
    pixels = np.asarray(picture.crop((-1, top - 1, picture.width, bottom))).reshape(bottom - top + 1, -1)
    left, above = pixels[1:, :-3], pixels[:-1, 3:]
    rows = np.full((bottom - top, 1 + 3 * picture.width), AVERAGE_FILTER, np.uint8)
    rows[:, 1:] = pixels[1:, 3:] - ((left & above) + ((left ^ above) >> 1))
    # Run-length matching alone suits filtered photos, and is the quickest deflate.
    deflater = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return rows.data, deflater.compress(rows.data) + deflater.flush(zlib.Z_SYNC_FLUSH)
