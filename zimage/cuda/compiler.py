"""Compiles kernels with NVRTC or, for AMD cards, hipRTC, and caches the code on disk. Compiling needs no GPU."""

import ctypes
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from zimage import files
from zimage.cuda import hip
from zimage.errors import KernelBuildError

KERNELS = files.shipped("kernels")
OPTIONS = ["--std=c++17", "-default-device", "--ptxas-options=-v"]
HIP_OPTIONS = ["-std=c++17"]
DIGEST_BYTES = 32
# This stands for an AMD card wherever an `sm` is asked for. It is below every NVIDIA card, so it passes no test of age.
AMD = 0


@dataclass(frozen=True)
class Source:
    """A file of `kernels/`, with the macros that make one variant of it."""

    file: str
    macros: tuple[tuple[str, str], ...] = ()
    oldest_sm: int = 75
    hopper_only: bool = False
    portable: bool = False
    """Whether it also runs on AMD cards."""
    layout_checks: str = ""
    """Assertions that are appended to the file, so that it does not compile if a struct differs from Python's."""

    @staticmethod
    def of(
        file: str,
        *structs: type[ctypes.Structure],
        oldest_sm: int = 75,
        hopper_only: bool = False,
        portable: bool = False,
        **macros: object,
    ) -> "Source":
        """`structs` are the ctypes structures that the kernel takes. `macros` are the constants that both sides use."""
        checks = dict.fromkeys(check for struct in structs for check in _layout_checks(struct))
        spelled_macros = tuple((name, str(value)) for name, value in macros.items())
        return Source(file, spelled_macros, oldest_sm, hopper_only, portable, "".join(checks))

    def runs_on(self, sm: int) -> bool:
        if sm == AMD:
            return self.portable
        return sm == 90 if self.hopper_only else sm >= self.oldest_sm

    def text(self) -> bytes:
        return (KERNELS / self.file).read_bytes() + self.layout_checks.encode()

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.macros)])


def _layout_checks(struct: type[ctypes.Structure]) -> Iterator[str]:
    """Yields assertions on the kernel's struct that has this class's name, or its `cuda_name`."""
    name = getattr(struct, "cuda_name", struct.__name__)
    # An empty C++ struct has one byte.
    yield f'static_assert(sizeof({name}) == {max(1, ctypes.sizeof(struct))}, "{name} differs from Python\'s");\n'
    for field, field_type, *_ in struct._fields_:
        same_offset = f"OFFSET_OF({name}, {field}) == {getattr(struct, field).offset}"
        same_size = f"sizeof({name}::{field}) == {ctypes.sizeof(field_type)}"
        yield f'static_assert({same_offset} && {same_size}, "{name}::{field} differs from Python\'s");\n'
        if issubclass(field_type, ctypes.Structure):
            yield from _layout_checks(field_type)


class Target(NamedTuple):
    sm: int
    ptx: bool = False
    """Whether to compile to PTX, which the driver can translate for this card or any later one."""
    gfx: str = ""
    """An AMD card's architecture, with any features, such as "gfx942:sramecc+:xnack-"."""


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
    """A card that is newer than NVRTC gets PTX for the newest card that NVRTC knows."""
    known = max((each for each in _nvrtc().nvrtcGetSupportedArchs()[1] if each <= sm), default=sm)
    return Target(known, ptx=known != sm)


def compile_source(source: Source, target: Target) -> tuple[bytes, str]:
    """Returns the code and the compiler's log. NVRTC's log has a report of registers and spills."""
    if target.gfx:
        options = [*HIP_OPTIONS, f"-I{KERNELS}", *(f"-D{name}={value}" for name, value in source.macros)]
        return hip.compile_text(source.text(), Path(source.file).name, target.gfx, options)
    return _compile_with_nvrtc(source, target)


def _compile_with_nvrtc(source: Source, target: Target) -> tuple[bytes, str]:
    nvrtc = _nvrtc()
    architecture = f"compute_{target.sm}" if target.ptx else f"sm_{target.sm}"
    if source.hopper_only:
        architecture += "a"  # wgmma exists only in sm_90a.
    options = [*OPTIONS, f"--gpu-architecture={architecture}", f"--include-path={KERNELS}"]
    options += (f"--define-macro={name}={value}" for name, value in source.macros)
    _, program = nvrtc.nvrtcCreateProgram(source.text(), source.file.encode(), 0, [], [])

    def output(kind: str) -> bytes:
        """NVRTC has a pair of functions for each kind of output, such as nvrtcGetPTXSize and nvrtcGetPTX."""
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


def cache_path(source: Source, target: Target) -> Path:
    compiler = (hip.version(), HIP_OPTIONS) if target.gfx else (nvrtc_version(), OPTIONS)
    key = repr((source, target, compiler, sources_digest()))
    return files.cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()


def compiled(source: Source, target: Target) -> bytes:
    """Returns the code from the cache, or compiles it. An entry starts with its own hash, so damage is noticed."""
    path = cache_path(source, target)
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    digest, code = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
    if hashlib.sha256(code).digest() != digest:
        code, _ = compile_source(source, target)
        files.write_to_cache(path, hashlib.sha256(code).digest() + code)
    return code
