"""AMD's runtime and its compiler, hipRTC, through ctypes.

Both are the copies that a ROCm build of torch has loaded. Another copy of the runtime would not know torch's streams.
"""

import ctypes
import functools
import re
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

import psutil

from zimage.errors import KernelBuildError, KernelError

# The parameters of the functions that we call, as in hip_runtime_api.h and hiprtc.h. Each returns 0 for success.
RUNTIME_FUNCTIONS: dict[str, list[Any]] = {
    "hipRuntimeGetVersion": [POINTER(c_int)],
    "hipGetLastError": [],
    "hipModuleLoadData": [POINTER(c_void_p), c_void_p],
    "hipModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}
COMPILER_FUNCTIONS: dict[str, list[Any]] = {
    "hiprtcCreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, POINTER(c_char_p), POINTER(c_char_p)],
    "hiprtcCompileProgram": [c_void_p, c_int, POINTER(c_char_p)],
    "hiprtcGetProgramLogSize": [c_void_p, POINTER(c_size_t)],
    "hiprtcGetProgramLog": [c_void_p, c_char_p],
    "hiprtcGetCodeSize": [c_void_p, POINTER(c_size_t)],
    "hiprtcGetCode": [c_void_p, c_char_p],
    "hiprtcDestroyProgram": [POINTER(c_void_p)],
}
# The files are named like libamdhip64.so.7 and libhiprtc.so on Linux, and amdhip64_7.dll and hiprtc0702.dll on Windows.
RUNTIME_FILE = re.compile(r"(lib)?amdhip64[\d_]*\.(so|dll)")
COMPILER_FILE = re.compile(r"(lib)?hiprtc\d*\.(so|dll)")


def library_paths(loaded: Sequence[Path]) -> tuple[Path, Path]:
    """Returns the runtime and the compiler, given the files that this process has loaded."""
    runtimes = {path for path in loaded if RUNTIME_FILE.match(path.name)}
    if not runtimes:
        raise OSError("torch has not loaded amdhip64")
    if len(runtimes) > 1:
        raise OSError("several copies of amdhip64 are loaded, and only one is torch's")
    [runtime] = runtimes
    candidates = *loaded, *sorted(runtime.parent.iterdir())
    compiler = next((path for path in candidates if COMPILER_FILE.match(path.name)), None)
    if compiler is None:
        raise OSError(f"there is no hiprtc beside {runtime}")
    return runtime, compiler


def _open(path: Path, functions: dict[str, list[Any]], error_name: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, parameters in functions.items():
        library_function = getattr(library, name)
        library_function.argtypes = parameters
    getattr(library, error_name).restype = c_char_p
    return library


@functools.cache
def _libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    runtime, compiler = library_paths([Path(mapping.path) for mapping in psutil.Process().memory_maps()])
    return (
        _open(runtime, RUNTIME_FUNCTIONS, "hipGetErrorName"),
        _open(compiler, COMPILER_FUNCTIONS, "hiprtcGetErrorString"),
    )


def _runtime() -> ctypes.CDLL:
    return _libraries()[0]


def _compiler() -> ctypes.CDLL:
    return _libraries()[1]


def _check(status: int, error: type[KernelError] = KernelError) -> None:
    if status:
        _runtime().hipGetLastError()  # This clears the error, which torch would otherwise report as its own.
        raise error(f"HIP reports {_runtime().hipGetErrorName(status).decode()}")


@functools.cache
def version() -> str:
    """Returns the version of HIP, which the runtime and the compiler share. hiprtcVersion always says 9.0."""
    _check(_runtime().hipRuntimeGetVersion(byref(number := c_int())))
    return f"{number.value // 10_000_000}.{number.value // 100_000 % 100}.{number.value % 100_000}"


def compile_text(text: bytes, file: str, architecture: str, options: Sequence[str]) -> tuple[bytes, str]:
    """Returns a code object for an architecture such as gfx1100, and the compiler's log. It needs no GPU."""
    compiler, program = _compiler(), c_void_p()
    encoded = [option.encode() for option in (f"--offload-arch={architecture}", *options)]

    def output(kind: str) -> bytes:
        """hipRTC has a pair of functions for each kind of output, such as hiprtcGetCodeSize and hiprtcGetCode."""
        getattr(compiler, f"hiprtcGet{kind}Size")(program, byref(size := c_size_t()))
        data = ctypes.create_string_buffer(size.value)
        getattr(compiler, f"hiprtcGet{kind}")(program, data)
        return data.raw

    compiler.hiprtcCreateProgram(byref(program), text, file.encode(), 0, None, None)
    try:
        status = compiler.hiprtcCompileProgram(program, len(encoded), (c_char_p * len(encoded))(*encoded))
        log = output("ProgramLog").decode(errors="replace").rstrip("\0")
        if status:
            reason = log.strip() or compiler.hiprtcGetErrorString(status).decode()
            raise KernelBuildError(f"{file} did not compile for {architecture}: {reason}")
        return output("Code"), log
    finally:
        compiler.hiprtcDestroyProgram(byref(program))


class Module:
    """A code object, loaded on the current device. Only that device can run its kernels."""

    def __init__(self, code: bytes) -> None:
        self.code = code  # The runtime keeps the address of these bytes, and does not copy them.
        self.handle = c_void_p()
        _check(_runtime().hipModuleLoadData(byref(self.handle), code), KernelBuildError)

    def function(self, name: str) -> c_void_p:
        _check(
            _runtime().hipModuleGetFunction(byref(function := c_void_p()), self.handle, name.encode()), KernelBuildError
        )
        return function


def launch(
    function: c_void_p, grid: tuple[int, int], threads: int, shared_bytes: int, stream: int, values: Any
) -> None:
    """`values` is an array with the address of each argument. Stream 0 is the current device's default stream."""
    _check(_runtime().hipModuleLaunchKernel(function, *grid, 1, threads, 1, 1, shared_bytes, stream, values, None))
