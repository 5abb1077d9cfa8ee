"""Reads AMD's code objects, which are ELF files. LLVM's "User Guide for AMDGPU Backend" describes them."""

import ctypes
import struct
from collections import namedtuple

import msgpack

Section = namedtuple("Section", "name type flags address offset size link info alignment entry_size")
Descriptor = namedtuple("Descriptor", "shared_bytes scratch_bytes entry resources properties")
SYMBOLS, NOTE, NO_BITS = 2, 7, 8
IS_LOADED = 2


def _section_table(header):
    """Returns the table's offset, the size of an entry, and the number of entries."""
    return struct.unpack_from("<Q10xHH", header, 0x28)


def read_at(address):
    """Returns the file that starts at this address. As in HIP, its length comes from its header."""
    offset, size, count = _section_table(ctypes.string_at(address, 64))
    return ctypes.string_at(address, offset + size * count)


class CodeObject:
    def __init__(self, code):
        assert code.startswith(b"\x7fELF")
        self.code = code
        offset, size, count = _section_table(code)
        self.sections = [Section(*struct.unpack_from("<IIQQQQIIQQ", code, offset + i * size)) for i in range(count)]
        metadata = self._metadata()
        self.architecture = metadata["amdhsa.target"].removeprefix("amdgcn-amd-amdhsa--")
        self.kernels = {kernel[".name"]: kernel for kernel in metadata["amdhsa.kernels"]}

    def _contents(self, section):
        return self.code[section.offset : section.offset + section.size]

    def _section(self, kind):
        return next(section for section in self.sections if section.type == kind)

    def _metadata(self):
        note = self._contents(self._section(NOTE))
        _, size, _, owner = struct.unpack_from("<III8s", note)
        assert owner == b"AMDGPU\0\0"
        return msgpack.unpackb(note[20 : 20 + size])

    def symbols(self):
        """Returns each symbol's address and size."""
        table = self._section(SYMBOLS)
        names = self._contents(self.sections[table.link])
        entries = struct.iter_unpack("<I4xQQ", self._contents(table))
        return {names[name:].partition(b"\0")[0].decode(): (address, size) for name, address, size in entries}

    def image(self):
        """Returns the sections as they lie in a card's memory."""
        loaded = [section for section in self.sections if section.flags & IS_LOADED]
        image = bytearray(max(section.address + section.size for section in loaded))
        for section in loaded:
            if section.type != NO_BITS:
                image[section.address : section.address + section.size] = self._contents(section)
        return image

    def descriptor(self, name):
        """Returns what the card is told of a kernel. `resources` is the register COMPUTE_PGM_RSRC2."""
        address, _ = self.symbols()[self.kernels[name][".symbol"]]
        descriptor = Descriptor(*struct.unpack_from("<II8xq28xIH", self.image(), address))
        return descriptor._replace(entry=address + descriptor.entry)
