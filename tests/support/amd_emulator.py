"""Runs AMD machine code on tensors in main memory, in the emulator of a tinygrad checkout."""

import ctypes
import functools
import os
import sys

import pytest

FOLDER = os.environ.get("TINYGRAD_FOLDER")
needs_emulator = pytest.mark.skipif(not FOLDER, reason="set TINYGRAD_FOLDER to a checkout of tinygrad")
INSTRUCTION_SETS = {"gfx1100": "rdna3", "gfx1201": "rdna4", "gfx942": "cdna"}
# The bits of a descriptor's properties that ask for values in the first scalar registers. Ours ask for one of them.
USER_REGISTERS, ARGUMENTS_ADDRESS = 0x7F, 0x08
SHARED_BYTES = 64 << 10
# The field of COMPUTE_PGM_RSRC2 with the size of shared memory, in units of 512 bytes. An offset can double an address.
SHARED_SIZE = 2 * SHARED_BYTES // 512 << 15
# The emulator has no caches, and so lacks the instructions that stand beside a barrier to empty them.
CACHE_INSTRUCTIONS = {
    "rdna3": [bytes.fromhex("0000ace0 00000000")],  # buffer_gl0_inv
    "rdna4": [bytes.fromhex(f"7c{code}ee 00000400 00000000") for code in ("c00a", "000b")],  # global_inv and global_wb
    "cdna": [],
}
NO_OPERATION = bytes.fromhex("000080bf")
# The emulator runs the pseudocode of AMD's manuals. It misreads these phrases, so they are put in other words.
REPHRASED = {
    "/ 4U % 64U": "/ 4U & 63U",  # It skips a remainder, in ds_bpermute_b32.
    # It takes the power in FP32, so v_ldexp_f32 would make 0.5 * 2^128 infinite.
    "S0.f32 * 2.0F ** S1.i32": "S0.f32 * 2.0F ** (S1.i32 >> 1) * 2.0F ** (S1.i32 - (S1.i32 >> 1))",
    # It has no constants for FP16's infinity and NaN, in v_div_fixup_f16.
    "sign_out ? -INF.f16 : +INF.f16": "f32_to_f16(sign_out ? -INF.f32 : +INF.f32)",
    "16'F(0xfe00)": "f32_to_f16(NAN.f32)",
}


@functools.cache
def _emulator():
    sys.path.insert(0, FOLDER)
    try:
        from test.mockgpu.amd import emu
    finally:
        sys.path.remove(FOLDER)
    parse = emu.parse_pcode

    def parse_mended(pseudocode, values=None):
        for phrase, other_words in REPHRASED.items():
            pseudocode = pseudocode.replace(phrase, other_words)
        # It reads shared memory even for lanes that are switched off, whose addresses may point anywhere.
        if values and "_lds" in values and "ADDR" in values:
            values = values | {"_active": values["ADDR"] < SHARED_BYTES}
        return parse(pseudocode, values)

    emu.parse_pcode = parse_mended
    return emu


def run(code_object, name, grid, block, arguments):
    """`arguments` is the kernel's whole argument segment."""
    instruction_set = INSTRUCTION_SETS[code_object.architecture.partition(":")[0]]
    descriptor = code_object.descriptor(name)
    assert descriptor.properties & USER_REGISTERS == ARGUMENTS_ADDRESS
    image = code_object.image()
    for instruction in CACHE_INSTRUCTIONS[instruction_set]:
        image = image.replace(instruction, NO_OPERATION * (len(instruction) // 4))
    memory, segment = ctypes.create_string_buffer(bytes(image)), ctypes.create_string_buffer(bytes(arguments))
    _emulator().run_asm(
        *(ctypes.addressof(memory) + descriptor.entry, len(image) - descriptor.entry, *grid, *block),
        ctypes.addressof(segment),
        rsrc2=descriptor.resources | SHARED_SIZE,
        scratch_size=descriptor.scratch_bytes,
        arch=instruction_set,
    )
