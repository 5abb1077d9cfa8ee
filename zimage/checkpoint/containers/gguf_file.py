"""Reads a GGUF file's header. The gguf package's reader takes seconds over a tokenizer's 300,000 strings."""

import math
import struct
from typing import Any, BinaryIO

from zimage.checkpoint.containers.stored import FLOAT_TYPES, File, Packing, Stored
from zimage.errors import CheckpointError
from zimage.formats.blocks import BLOCK_FORMATS

MAGIC = b"GGUF"
ALIGNMENT = 32
# ggml's numbers for its types. Those that are not read are here so that a refusal can name them.
TYPES = dict(
    enumerate(
        "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL "  # noqa: SIM905
        "IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4 NVFP4".split()
    )
)
STRING, ARRAY = 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
TRUE_SHAPE = "comfy.gguf.orig_shape."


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

    def value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self.string() if kind == STRING else self.numbers(NUMBERS[kind])[0]
        kind, count = struct.unpack("<IQ", self.take(12))
        return [self.string() for _ in range(count)] if kind == STRING else self.numbers(NUMBERS[kind], count)


def byte_count(dtype: str, values: int) -> int:
    layout = BLOCK_FORMATS.get(dtype.lower())
    if layout and values % layout.values:
        raise ValueError(f"{values} values are not whole blocks of {dtype}")
    if layout:
        return values // layout.values * layout.bytes
    return values * FLOAT_TYPES[dtype].itemsize if dtype in FLOAT_TYPES else 0


def read(file: File, stream: BinaryIO) -> tuple[dict[str, Stored], dict[str, Any]]:
    cursor = _Cursor(stream, file.version[0])
    if (version := cursor.numbers("I")[0]) not in (2, 3):
        raise CheckpointError(f"{file.path} is GGUF version {version}, but only 2 and 3 are read; use another file")
    tensor_count, metadata_count = cursor.numbers("Q", 2)
    metadata = {cursor.string(): cursor.value(*cursor.numbers("I")) for _ in range(metadata_count)}
    entries: list[Any] = [
        (cursor.string(), cursor.numbers("Q", *cursor.numbers("I")), *struct.unpack("<IQ", cursor.take(12)))
        for _ in range(tensor_count)
    ]
    data = stream.tell() + -stream.tell() % (metadata.get("general.alignment") or ALIGNMENT)
    tensors = {}
    for name, sizes, kind, offset in entries:
        dtype = TYPES.get(kind, "-").replace("-", f"type {kind}")
        shape = tuple(metadata.get(TRUE_SHAPE + name, sizes[::-1]))
        if math.prod(shape) != math.prod(sizes):
            raise ValueError(f"{name} has two shapes, {list(shape)} and {list(sizes[::-1])}")
        end = data + offset + byte_count(dtype, math.prod(shape))
        packing = Packing(dtype.lower())
        tensors[name] = Stored(
            file, dtype, shape, data + offset, end, packing if packing.mode in BLOCK_FORMATS else None
        )
    return tensors, metadata
