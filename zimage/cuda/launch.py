"""Loading kernels, and launching them on torch's current stream."""

import ctypes
import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from zimage.cuda.card import card
from zimage.cuda.compiler import Source, cubin
from zimage.errors import KernelError

TensorMap = ctypes.c_ubyte * 128
BOX_ROW_BYTES = 128


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...]) -> Any:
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
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, ctypes.Structure) and not ctypes.sizeof(value):
        return ctypes.c_char()  # An empty C++ struct has one byte.
    # The driver reads as many bytes as the parameter has, so 64 bits also serve an int and a null pointer.
    return ctypes.c_int64(value or 0) if value is None or isinstance(value, int) else value


@functools.cache
def library(source: Source, sm: int) -> Any:
    return _checked(_driver().cuLibraryLoadData(cubin(source, sm), [], [], 0, [], [], 0))


def prepare(device: torch.device, sources: Iterable[Source]) -> None:
    """Compiles side by side. A failure is left for the call that needs the kernel to report."""
    sm = card(device).sm
    with ThreadPoolExecutor(os.cpu_count(), "zimage-compiler") as compilers:
        for source in dict.fromkeys(source for source in sources if source.runs_on(sm)):
            compilers.submit(library, source, sm)


class Kernel:
    """One entry point of a source, on one device."""

    def __init__(self, source: Source, name: str, device: torch.device, shared_bytes: int = 0) -> None:
        driver = _driver()
        self.device, self.shared_bytes = device, shared_bytes
        self.context = _context(device.index)
        with self.context:
            entry = _checked(driver.cuLibraryGetKernel(library(source, card(device).sm), name.encode()))
            self.function = _checked(driver.cuKernelGetFunction(entry))
            if shared_bytes:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))
        # Lets the kernel start while the last one drains: see await_previous_kernel in numbers.cuh.
        self.early_start = driver.CUlaunchAttribute()
        self.early_start.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self.early_start.value.programmaticStreamSerializationAllowed = int(card(device).sm >= 90)

    def __call__(self, blocks: int | tuple[int, int], threads: int, *arguments: Any) -> None:
        """Tensors pass as pointers, None as null, floats as FP32, and ctypes structures as they are."""
        config = _driver().CUlaunchConfig()
        config.gridDimX, config.gridDimY = blocks if isinstance(blocks, tuple) else (blocks, 1)
        config.blockDimX = threads
        config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = self.shared_bytes
        config.hStream = torch.cuda.current_stream(self.device).cuda_stream
        config.attrs = [self.early_start]
        config.numAttrs = 1
        values = [_argument(value) for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        with self.context:
            _checked(_driver().cuLaunchKernelEx(config, self.function, ctypes.addressof(pointers), 0))


kernel = functools.cache(Kernel)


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
