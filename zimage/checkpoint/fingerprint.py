"""Tells weights apart by their content, without reading them all."""

import hashlib
from collections.abc import Iterable

from zimage.checkpoint.containers.stored import Container, OpenFile
from zimage.checkpoint.part import Part

SAMPLE_BYTES = 1024
DIGITS = 16


def fingerprint(parts: Iterable[Part]) -> str:
    """Hashes 1 KiB from the middle of every tensor, which is enough since training changes whole tensors."""
    digest = hashlib.sha256()
    opened: dict[Container, OpenFile] = {}
    for part in parts:
        for _, pieces in sorted((part.stored or {}).items()):
            for piece in pieces:
                start, size = piece.span(0, piece.count)
                sample = bytearray(min(size, SAMPLE_BYTES))
                if piece.file not in opened:
                    opened[piece.file] = OpenFile(piece.file)
                opened[piece.file].read_into(memoryview(sample), start + (size - len(sample)) // 2)
                digest.update(sample)
    return digest.hexdigest()[:DIGITS]
