"""The NVIDIA driver, reached without torch."""

import contextlib
import ctypes
import sys
import threading


def _driver() -> ctypes.CDLL | None:
    """Returns the started driver, if there is one and it has a GPU."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("nvcuda" if sys.platform == "win32" else "libcuda.so.1")
        if driver.cuInit(0) == 0:
            return driver
    return None


def driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA that the driver runs, or None if it sees no GPU."""
    if (driver := _driver()) is None:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value // 1000, version.value % 1000 // 10


def wake_first_gpu() -> None:
    """Starts the driver while torch is being imported. That takes 0.4 s, and does not hold the GIL."""

    def wake() -> None:
        if driver := _driver():
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)

    threading.Thread(target=wake, name="zimage-wake").start()
