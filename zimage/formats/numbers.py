"""Bit fields, small floats, and arithmetic that gives the same bits on every device."""

import functools

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E4M3_MAX = 448.0


def has_values(x: Tensor) -> bool:
    """Returns False for the fake tensors with which `torch.compile` works out shapes. Those cannot be checked."""
    return x.untyped_storage().device.type != "meta"


def unpack(data: Tensor, bits: int, run: int) -> Tensor:
    """Splits [..., bytes] into [..., fields] of `bits` bits.

    Within each `run` of bytes, field j is in byte j % run, from bit (j // run) * bits upwards.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    runs = data.unflatten(-1, (data.shape[-1] // run, 1, run))
    return ((runs >> shifts) & (2**bits - 1)).flatten(-3)


def pack(fields: Tensor, bits: int, run: int) -> Tensor:
    """This is the inverse of `unpack`. Bits above `bits` are dropped."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)[:, None]
    runs = fields.unflatten(-1, (fields.shape[-1] // (len(shifts) * run), len(shifts), run))
    return ((runs & (2**bits - 1)) << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def exact_quotient(x: Tensor, divisor: float) -> Tensor:
    """Returns `x / divisor`. Given a plain number, CUDA would multiply by its inverse, which rounds differently."""
    return x / x.new_full((), divisor)


def in_units(x: Tensor, scale: Tensor) -> Tensor:
    """Returns `x / scale`, or 0 where the scale is 0."""
    return torch.where(scale == 0, 0, x / scale)


def _on_device(table: tuple[float, ...], device: torch.device) -> Tensor:
    """Builds the table on the device each time, so that it works inside a CUDA graph.

    A capture forbids a copy from the host, and a table cached during a capture would have no values until the replay.
    """
    return torch.cat([torch.full([1], value, dtype=torch.float32, device=device) for value in table])


def look_up(table: tuple[float, ...], codes: Tensor) -> Tensor:
    return _on_device(table, codes.device)[codes.int()]


def midpoints(table: tuple[float, ...], device: torch.device) -> Tensor:
    values = _on_device(table, device)
    return (values[:-1] + values[1:]) / 2


def to_e2m1(x: Tensor) -> Tensor:
    """Returns four-bit codes, the sign in bit 3. Ties go to the even code, and what is too large becomes 6."""
    size = x.abs().contiguous()
    edges = midpoints(E2M1, x.device)
    down, up = (torch.bucketize(size, edges, right=right, out_int32=True) for right in (False, True))
    return torch.where(down % 2 == 0, down, up).to(torch.uint8) | x.signbit().to(torch.uint8) << 3


def from_e2m1(codes: Tensor) -> Tensor:
    return look_up((*E2M1, *(-value for value in E2M1)), codes)


def to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def is_fp8(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize == 1


def as_copyable(x: Tensor) -> Tensor:
    """Returns FP8 values as their bytes, which every device can copy. Other types stay as they are."""
    return x.view(torch.uint8) if is_fp8(x) else x


def to_device(x: Tensor, device: torch.device) -> Tensor:
    return as_copyable(x).to(device).view(x.dtype)


def lacks_fp8(device: torch.device) -> bool:
    """A Mac's GPU can hold FP8 values, but torch has no operation on them there."""
    return device.type == "mps"


def to_fp32(x: Tensor) -> Tensor:
    if is_fp8(x) and lacks_fp8(x.device):
        return _fp8_values(x.dtype, x.device)[x.view(torch.uint8).int()]
    return x.float()


@functools.cache
def _fp8_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().to(device)
