"""CUDA sources to cubins or PTX, through NVRTC and a cache on disk. Compiling needs no GPU."""

import ctypes
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from zimage import files
from zimage.errors import KernelBuildError

KERNELS = files.shipped("kernels")
OPTIONS = ["--std=c++17", "-default-device", "--ptxas-options=-v"]
DIGEST_BYTES = 32


@dataclass(frozen=True)
class Source:
    """A file of `kernels/`, with the macros that make one variant of it."""

    file: str
    macros: tuple[tuple[str, str], ...] = ()
    oldest_sm: int = 75
    hopper_only: bool = False
    layout_checks: str = ""
    """Assertions that follow the file's text, so that a struct cannot differ from its twin in Python."""

    @staticmethod
    def of(
        file: str,
        *structs: type[ctypes.Structure],
        oldest_sm: int = 75,
        hopper_only: bool = False,
        **macros: object,
    ) -> "Source":
        """Whatever constant the launcher and the kernel both need is a macro, so that it is written once."""
        checks = "".join(dict.fromkeys(check for struct in structs for check in _layout_checks(struct)))
        return Source(file, tuple((name, str(value)) for name, value in macros.items()), oldest_sm, hopper_only, checks)

    def runs_on(self, sm: int) -> bool:
        return sm == 90 if self.hopper_only else sm >= self.oldest_sm

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.macros)])


def _layout_checks(struct: type[ctypes.Structure]) -> Iterator[str]:
    """Yields assertions on the kernel's struct that has this class's name, or its `cuda_name`."""
    name = getattr(struct, "cuda_name", struct.__name__)
    # An empty C++ struct has one byte.
    yield f'static_assert(sizeof({name}) == {max(1, ctypes.sizeof(struct))}, "{name} differs from Python\'s");\n'
    for field, kind, *_ in struct._fields_:
        same = f"__INTADDR__(&(({name}*)0)->{field}) == {getattr(struct, field).offset}"
        same += f" && sizeof({name}::{field}) == {ctypes.sizeof(kind)}"
        yield f'static_assert({same}, "{name}::{field} differs from Python\'s");\n'
        if issubclass(kind, ctypes.Structure):
            yield from _layout_checks(kind)


class Target(NamedTuple):
    sm: int
    ptx: bool = False
    """The driver translates PTX for any card from that one on."""


@functools.cache
def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


@functools.cache
def target_for(sm: int) -> Target:
    """A card that is newer than NVRTC gets the PTX of the newest that it knows."""
    known = max((each for each in _nvrtc().nvrtcGetSupportedArchs()[1] if each <= sm), default=sm)
    return Target(known, ptx=known != sm)


def compile_source(source: Source, target: Target) -> tuple[bytes, str]:
    """Returns the code, and the compiler's log with its report of registers and spills."""
    nvrtc = _nvrtc()
    architecture = f"{'compute' if target.ptx else 'sm'}_{target.sm}{'a' if source.hopper_only else ''}"
    options = [*OPTIONS, f"--gpu-architecture={architecture}", f"--include-path={KERNELS}"]
    options += (f"--define-macro={name}={value}" for name, value in source.macros)
    text = (KERNELS / source.file).read_bytes() + source.layout_checks.encode()
    _, program = nvrtc.nvrtcCreateProgram(text, source.file.encode(), 0, [], [])

    def output(kind: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return bytes(data)

    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = output("ProgramLog").decode(errors="replace").rstrip("\0")
        if status:
            raise KernelBuildError(f"{source.file} did not compile for {architecture}: {log.strip() or status.name}")
        return output("PTX" if target.ptx else "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def sources_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(KERNELS.rglob("*.cu*")))).hexdigest()


def compiled(source: Source, target: Target) -> bytes:
    """Compiles only what is not in the cache. An entry there starts with its own hash, so damage is noticed."""
    key = repr((source, target, OPTIONS, nvrtc_version(), sources_digest()))
    path = files.cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    digest, code = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
    if hashlib.sha256(code).digest() != digest:
        code, _ = compile_source(source, target)
        files.write_to_cache(path, hashlib.sha256(code).digest() + code)
    return code
