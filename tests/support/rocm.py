"""A ROCm build of torch with an AMD card, simulated on the CPU. The compiler is the real hipRTC."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from types import SimpleNamespace

import amd_emulator
import code_objects
import pytest
import torch

from zimage import notices, ops
from zimage.cuda import card, hip, launch, verdicts

LIBRARIES = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
needs_rocm = pytest.mark.skipif(not (LIBRARIES / "libhiprtc.so").exists(), reason="needs hipRTC, in ROCM_PATH")
# These are an RX 6000, an RX 7000, an RX 9000 and an MI300, as torch names them. Only the last has 64 lanes.
ARCHITECTURES = ("gfx1030", "gfx1100", "gfx1201", "gfx942:sramecc+:xnack-")
STREAM = 0x7F12_3456_7800
PORTABLE_OPS = [op for op in ops.OPS.values() if op.portable]


@functools.cache
def _hiprtc():
    return hip._open(LIBRARIES / "libhiprtc.so", hip.COMPILER_FUNCTIONS, "hiprtcGetErrorString")


def _through_c(method):
    """The method gets its arguments as a C function with HIP's prototype would."""

    def call(self, *arguments):
        received = []
        prototype = ctypes.CFUNCTYPE(None, *hip.RUNTIME_FUNCTIONS[method.__name__])
        prototype(lambda *values: received.extend(values))(*arguments)
        return method(self, *received)

    return call


class Runtime:
    """Stands in for HIP's runtime, and checks each call against the code object and HIP's limits."""

    def __init__(self, architecture, emulate):
        self.architecture, self.emulate = architecture, emulate
        self.handles = [None]
        self.launched = []

    @_through_c
    def hipRuntimeGetVersion(self, version):
        version[0] = 70_051_831
        return 0

    def _give(self, destination, value):
        self.handles.append(value)
        destination[0] = self.handles.index(value)
        return 0

    @_through_c
    def hipModuleLoadData(self, module, image):
        code_object = code_objects.CodeObject(code_objects.read_at(image))
        assert code_object.architecture == self.architecture
        return self._give(module, code_object)

    @_through_c
    def hipModuleGetFunction(self, function, module, name):
        code_object, name = self.handles[module], name.decode()
        assert name in code_object.kernels
        return self._give(function, (code_object, name))

    @_through_c
    def hipModuleLaunchKernel(self, function, *rest):
        *sizes, shared_bytes, stream, addresses, extra = rest
        grid, block = sizes[:3], sizes[3:]
        code_object, name = self.handles[function]
        kernel = code_object.kernels[name]
        assert (shared_bytes, stream, bool(extra)) == (0, STREAM, False)
        assert all(0 < blocks * threads < 2**32 for blocks, threads in zip(grid, block, strict=True))
        assert block[0] * block[1] * block[2] <= kernel[".max_flat_workgroup_size"]
        self.launched.append(name)
        if self.emulate:
            amd_emulator.run(code_object, name, grid, block, _argument_segment(kernel, grid, block, addresses))
        return 0


def _argument_segment(kernel, grid, block, addresses):
    """HIP copies as many bytes from each address as the kernel's metadata says, and adds the launch's sizes."""
    hidden = {"hidden_grid_dims": 3}
    for axis, blocks, threads in zip("xyz", grid, block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": threads}
        hidden |= {f"hidden_remainder_{axis}": 0, f"hidden_global_offset_{axis}": 0}
    segment = bytearray(kernel[".kernarg_segment_size"])
    for index, argument in enumerate(kernel[".args"]):
        kind, offset, size = argument[".value_kind"], argument[".offset"], argument[".size"]
        if kind.startswith("hidden"):
            segment[offset : offset + size] = hidden[kind].to_bytes(size, "little")
        else:
            segment[offset : offset + size] = ctypes.string_at(addresses[index], size)
    return segment


def _forget_the_card():
    for cached in (
        card.why_no_kernels,
        card._card,
        hip.version,
        launch._library,
        launch._kernel,
        launch._proven_kernel,
    ):
        cached.cache_clear()


@contextlib.contextmanager
def simulated_card(architecture, emulate=False):
    """Inside, every device is this card, so tensors in main memory take its paths. Yields the `Runtime`.

    Unless `emulate` is set, a launch is checked and does nothing.
    """
    runtime = Runtime(architecture, emulate)
    name = "Emulated Radeon" if emulate else "Idle Radeon"  # The two must not share their proofs' verdicts.
    # torch gives an MI200 the same version as Hopper.
    properties = SimpleNamespace(name=name, gcnArchName=architecture, major=9, minor=0, multi_processor_count=2)
    stream = SimpleNamespace(cuda_stream=STREAM, synchronize=lambda: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "cuda", None)
        patch.setattr(torch.version, "hip", "7.0")
        patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        patch.setattr(torch.cuda, "current_stream", lambda _: stream)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(card, "is_amd", lambda _: True)
        patch.setattr("zimage.ops.core.op.is_amd", lambda _: True)
        patch.setattr(card, "_imitated_sm", None)
        patch.setattr(hip, "_runtime", lambda: runtime)
        patch.setattr(hip, "_compiler", _hiprtc)
        patch.setattr(verdicts, "_known", {})
        patch.setattr(notices, "_told", set())
        _forget_the_card()
        try:
            yield runtime
        finally:
            _forget_the_card()
