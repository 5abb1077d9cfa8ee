"""Loading kernels, and launching them on torch's current stream."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from zimage.cuda import hip, verdicts
from zimage.cuda.card import SHARED_KIB, Card, card, why_no_kernels
from zimage.cuda.compiler import Source, Target, compiled, sources_digest
from zimage.errors import KernelBuildError, KernelError

TensorMap = ctypes.c_ubyte * 128
BOX_ROW_BYTES = 128


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...]) -> Any:
    """A driver call returns its status and then any value. Returns the value, or raises for a bad status."""
    if result[0]:
        raise KernelError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


class _Context:
    """Makes a device's context current, since torch may not have done so in this thread."""

    def __init__(self, index: int) -> None:
        self.device = _checked(_driver().cuDeviceGet(index))
        self.handle = _checked(_driver().cuDevicePrimaryCtxRetain(self.device))

    def __enter__(self) -> None:
        _checked(_driver().cuCtxPushCurrent(self.handle))

    def __exit__(self, *_: object) -> None:
        _driver().cuCtxPopCurrent()


_context = functools.cache(_Context)


def _argument(value: Any) -> Any:
    # The driver reads as many bytes as the parameter has, so one 64-bit value suits an int, an i64 or a pointer.
    if value is None or isinstance(value, int):
        return ctypes.c_int64(value or 0)
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return value if ctypes.sizeof(value) else ctypes.c_char()  # An empty C++ struct has one byte.


def _addresses(values: list[Any]) -> Any:
    return (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))


@functools.lru_cache(maxsize=1024)
def _configuration(blocks: int | tuple[int, int], threads: int, shared_bytes: int, stream: int, early: bool) -> Any:
    """With `early`, the kernel may start before the previous one ends: see await_previous_kernel in numbers.cuh."""
    driver = _driver()
    early_start = driver.CUlaunchAttribute()
    early_start.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early_start.value.programmaticStreamSerializationAllowed = int(early)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY = blocks if isinstance(blocks, tuple) else (blocks, 1)
    config.blockDimX = threads
    config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = shared_bytes
    config.hStream = stream
    config.attrs = [early_start]
    config.numAttrs = 1
    return config


@functools.cache
def _library(source: Source, target: Target, index: int) -> Any:
    """Returns the loaded code, or the error as a string. An exception would not be cached, and would be retried."""
    try:
        if target.gfx:
            with torch.cuda.device(index):
                return hip.Module(compiled(source, target))
        library = _checked(_driver().cuLibraryLoadData(compiled(source, target), [], [], 0, [], [], 0))
        if target.ptx:  # The driver would put off translating it until the first call.
            with _context(index):
                _checked(_driver().cuLibraryGetModule(library))
        return library
    except KernelError as error:
        return str(error)


@contextlib.contextmanager
def compiling_in_background(device: torch.device, sources: Iterable[Source]) -> Iterator[None]:
    """Compiles on other threads, and waits for them at the block's end. A failure shows when its kernel is called."""
    compilers = ThreadPoolExecutor(os.cpu_count(), "zimage-compiler")
    try:
        if why_no_kernels(device) is None:
            gpu = card(device)
            sources_digest()  # Otherwise every thread would read all the files at once.
            for source in dict.fromkeys(source for source in sources if source.runs_on(gpu.sm)):
                compilers.submit(_library, source, gpu.target, device.index)
        yield
        compilers.shutdown()
    finally:
        compilers.shutdown(cancel_futures=True)


class Kernel:
    """One entry point of a source, on one device."""

    def __init__(self, source: Source, name: str, device: torch.device, card: Card, shared_bytes: int) -> None:
        self.device, self.shared_bytes = device, shared_bytes
        self.starts_early = card.target.sm >= 90
        self.context = _context(device.index)
        try:
            self.function = self._load(source, name, card)
        except KernelError as error:
            raise KernelBuildError(str(error)) from None

    def _load(self, source: Source, name: str, card: Card) -> Any:
        driver, library = _driver(), _library(source, card.target, self.device.index)
        if isinstance(library, str):
            raise KernelError(library)
        attributes = driver.CUfunction_attribute
        with self.context:
            function = _checked(driver.cuKernelGetFunction(_checked(driver.cuLibraryGetKernel(library, name.encode()))))
            if card.imitated:
                static_bytes = _checked(
                    driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
                )
                if static_bytes + self.shared_bytes > SHARED_KIB[card.sm] << 10:
                    raise KernelError(f"{name} needs more than the {SHARED_KIB[card.sm]} KiB that sm_{card.sm} has")
            if self.shared_bytes:
                limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
        return function

    def __call__(self, blocks: int | tuple[int, int], threads: int, *arguments: Any) -> None:
        """Tensors pass as pointers, None as null, floats as FP32, and ctypes structures as they are."""
        stream = torch.cuda.current_stream(self.device.index).cuda_stream
        config = _configuration(blocks, threads, self.shared_bytes, stream, self.starts_early)
        values = list(map(_argument, arguments))
        pointers = _addresses(values)
        with self.context:
            _checked(_driver().cuLaunchKernelEx(config, self.function, ctypes.addressof(pointers), 0))


class HipKernel:
    """The same as `Kernel`, on an AMD card."""

    def __init__(self, source: Source, name: str, device: torch.device, card: Card, shared_bytes: int) -> None:
        self.index, self.shared_bytes = device.index, shared_bytes
        module = _library(source, card.target, device.index)
        if isinstance(module, str):
            raise KernelBuildError(module)
        with torch.cuda.device(self.index):
            self.function = module.function(name)

    def __call__(self, blocks: int | tuple[int, int], threads: int, *arguments: Any) -> None:
        grid = blocks if isinstance(blocks, tuple) else (blocks, 1)
        stream = torch.cuda.current_stream(self.index).cuda_stream
        values = list(map(_argument, arguments))
        with torch.cuda.device(self.index):
            hip.launch(self.function, grid, threads, self.shared_bytes, stream, _addresses(values))


AnyKernel = Kernel | HipKernel


@functools.cache
def _kernel(source: Source, name: str, device: torch.device, card: Card, shared_bytes: int) -> AnyKernel:
    return (HipKernel if card.gfx else Kernel)(source, name, device, card, shared_bytes)


@functools.cache
def _proven_kernel(source: Source, name: str, device: torch.device, gpu: Card, shared_bytes: int) -> AnyKernel:
    """An exception is not cached, so a verdict is looked up only until the kernel has passed."""
    built = _kernel(source, name, device, gpu, shared_bytes)
    entry = verdicts.Entry(source, name, gpu)
    if verdicts.verdict(entry) != verdicts.PASSED:
        raise verdicts.NotPassed(entry)
    return built


def kernel(source: Source, name: str, device: torch.device, shared_bytes: int = 0) -> AnyKernel:
    """Returns a kernel that has passed its proof. For any other it raises `NotPassed`, which the op handles."""
    if watcher := verdicts.current_watcher.get():
        watcher(verdicts.Entry(source, name, card(device)))
        return _kernel(source, name, device, card(device), shared_bytes)
    return _proven_kernel(source, name, device, card(device), shared_bytes)


def tensor_map(tensor: Tensor, *box: int) -> Any:
    """Describes a tensor to TMA, which then copies swizzled boxes of shape [*box, 128 bytes]."""
    return _tensor_map(tensor.device.index, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize, box)


@functools.lru_cache(maxsize=4096)
def _tensor_map(
    index: int, address: int, shape: torch.Size, strides: tuple[int, ...], itemsize: int, box: tuple[int, ...]
) -> Any:
    driver = _driver()
    with _context(index):
        encoded = _checked(
            driver.cuTensorMapEncodeTiled(
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
                len(shape),
                address,
                [driver.cuuint64_t(size) for size in reversed(shape)],
                [driver.cuuint64_t(itemsize * stride) for stride in reversed(strides[:-1])],
                [driver.cuuint32_t(size) for size in (BOX_ROW_BYTES // itemsize, *reversed(box))],
                [driver.cuuint32_t(1)] * len(shape),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return TensorMap.from_buffer_copy(TensorMap.from_address(encoded.getPtr()))
