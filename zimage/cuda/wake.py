"""Starts the NVIDIA driver while torch is being imported. That takes 0.4 s, none of it under Python's lock."""

import contextlib
import ctypes
import sys
import threading


def _wake() -> None:
    with contextlib.suppress(OSError):  # There is no driver.
        driver = ctypes.CDLL("nvcuda" if sys.platform == "win32" else "libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


def wake_first_gpu() -> None:
    threading.Thread(target=_wake, name="zimage-wake").start()
