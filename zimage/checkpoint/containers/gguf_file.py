"""Reads a GGUF file's header. The gguf package's reader takes seconds over a tokenizer's 300,000 strings."""

import math
import struct
from typing import Any, BinaryIO

from zimage.checkpoint.containers.stored import FLOAT_TYPES, Packing, Stored, WeightsFile
from zimage.errors import CheckpointError
from zimage.formats.blocks import BLOCK_FORMATS

MAGIC = b"GGUF"
ALIGNMENT = 32
# ggml's numbers for its types. Those that we cannot read are listed so that an error can name them.
# fmt: off
TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K",
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16",
    34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4",
}
# fmt: on
# GGUF's numbers for the types of metadata. For those that are numbers, `NUMBERS` has the code that struct uses.
STRING, ARRAY = 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# ComfyUI-GGUF reshapes some tensors so that blocks divide them, and keeps the shape under this key plus their name.
TRUE_SHAPE = "comfy.gguf.orig_shape."
# ggml has 4, and a true shape may have a few more. The product of very many sizes would take quadratic time.
MAX_AXES = 8


class _Cursor:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream = stream
        self.left = size - stream.seek(len(MAGIC))

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise EOFError
        self.left -= size
        return self.stream.read(size)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode()

    def number(self, code: str) -> Any:
        return self.numbers(code)[0]

    def value(self) -> Any:
        """Reads a metadata value, which starts with its type."""
        value_type = self.number("I")
        if value_type == STRING:
            return self.string()
        if value_type != ARRAY:
            return self.number(NUMBERS[value_type])
        item_type, count = self.number("I"), self.number("Q")
        if item_type == STRING:
            return [self.string() for _ in range(count)]
        return self.numbers(NUMBERS[item_type], count)

    def tensor_info(self) -> tuple[str, tuple[int, ...], int, int]:
        """Reads a tensor's name, its shape in torch's order, its type and its offset."""
        name = self.string()
        sizes = self.numbers("Q", self.number("I"))
        return name, sizes[::-1], self.number("I"), self.number("Q")


def _byte_count(dtype: str, values: int) -> int:
    """Returns 0 for a type that we cannot read. Such a tensor is refused later, if the model needs it."""
    layout = BLOCK_FORMATS.get(dtype.lower())
    if layout and values % layout.values:
        raise ValueError(f"{values} values are not whole blocks of {dtype}")
    if layout:
        return values // layout.values * layout.bytes
    return values * FLOAT_TYPES[dtype].itemsize if dtype in FLOAT_TYPES else 0


def read(file: WeightsFile, stream: BinaryIO) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Returns the tensors and the metadata."""
    cursor = _Cursor(stream, file.size)
    if (version := cursor.number("I")) not in (2, 3):
        raise CheckpointError(f"{file.path} is GGUF version {version}, but only 2 and 3 are read; use another file")
    tensor_count, metadata_count = cursor.numbers("Q", 2)
    metadata = {cursor.string(): cursor.value() for _ in range(metadata_count)}
    infos = [cursor.tensor_info() for _ in range(tensor_count)]
    header_end = stream.tell()
    data_start = header_end + -header_end % (metadata.get("general.alignment") or ALIGNMENT)
    tensors = {}
    for name, stored_shape, type_number, offset in infos:
        dtype = TYPES.get(type_number, f"type {type_number}")
        shape = tuple(metadata.get(TRUE_SHAPE + name, stored_shape))
        if max(len(shape), len(stored_shape)) > MAX_AXES:
            raise ValueError(f"{name} has more than {MAX_AXES} axes")
        if math.prod(shape) != math.prod(stored_shape):
            raise ValueError(f"{name} has two shapes, {list(shape)} and {list(stored_shape)}")
        start = data_start + offset
        packing = Packing(dtype.lower()) if dtype.lower() in BLOCK_FORMATS else None
        tensors[name] = Stored(file, dtype, shape, start, start + _byte_count(dtype, math.prod(shape)), packing)
    return tensors, metadata
