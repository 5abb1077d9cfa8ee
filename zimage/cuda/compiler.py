"""CUDA sources to cubins, through NVRTC and a cache on disk. Compiling needs no GPU."""

import ctypes
import functools
import hashlib
import io
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from zimage import files
from zimage.errors import KernelError

KERNELS = files.shipped("kernels")
OPTIONS = {"std": "c++17", "device_as_default_execution_space": True, "ptxas_options": "-v"}
DIGEST_BYTES = 32
# cuda.core replaces its own module while it is imported, so a second thread would find it half made.
_importing = threading.Lock()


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
    name = struct.__name__
    # An empty C++ struct has one byte.
    yield f'static_assert(sizeof({name}) == {max(1, ctypes.sizeof(struct))}, "{name} differs from Python\'s");\n'
    for field, kind, *_ in struct._fields_:
        same = f"__INTADDR__(&(({name}*)0)->{field}) == {getattr(struct, field).offset}"
        same += f" && sizeof({name}::{field}) == {ctypes.sizeof(kind)}"
        yield f'static_assert({same}, "{name}::{field} differs from Python\'s");\n'
        if issubclass(kind, ctypes.Structure):
            yield from _layout_checks(kind)


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    with _importing:
        from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_source(source: Source, sm: int) -> tuple[bytes, str]:
    """Returns the cubin, and the compiler's log with its report of registers and spills."""
    with _importing:
        from cuda.core import Program, ProgramOptions

    log = io.StringIO()
    options = ProgramOptions(
        name=source.file,
        arch="sm_90a" if source.hopper_only else f"sm_{sm}",
        include_path=str(KERNELS),
        define_macro=list(source.macros) or None,
        **OPTIONS,  # type: ignore[arg-type]
    )
    try:
        program = Program((KERNELS / source.file).read_text() + source.layout_checks, "c++", options)
        return bytes(program.compile("cubin", logs=log).code), log.getvalue()
    except Exception as error:  # cuda.core has no public class for NVRTC's errors in every supported release.
        raise KernelError(f"{source} did not compile for sm_{sm}: {error}") from error


@functools.cache
def sources_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(KERNELS.rglob("*.cu*")))).hexdigest()


def cubin(source: Source, sm: int) -> bytes:
    """Compiles only what is not in the cache. An entry there starts with its own hash, so damage is noticed."""
    key = repr((source, sm, OPTIONS, nvrtc_version(), sources_digest()))
    path = files.cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    digest, code = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
    if hashlib.sha256(code).digest() != digest:
        code, _ = compile_source(source, sm)
        files.write_to_cache(path, hashlib.sha256(code).digest() + code)
    return code
