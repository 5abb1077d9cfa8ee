"""Encodes and decodes every quantised mode in PyTorch. The kernels give the same bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zimage.errors import InputError
from zimage.formats.blocks import BLOCK_FORMATS
from zimage.formats.numbers import (
    E2M1,
    E4M3_MAX,
    exact_quotient,
    from_e2m1,
    has_values,
    in_units,
    pack,
    to_e2m1,
    to_e4m3,
    to_fp32,
    unpack,
)
from zimage.formats.tensor import LARGEST_CODES, MODES, NVFP4_BLOCK, QuantizedTensor, bytes_shape, count_blocks

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def scale_axes(x: Tensor, mode: str, by: str | None, axis: int | None, group_size: int | None) -> list[int]:
    """Checks the arguments of `encode`. Returns the axes that share a scale, where groups are an axis of their own."""
    if mode not in MODES:
        cause = "can only be read" if mode in BLOCK_FORMATS else "is not known"
        raise InputError(f"mode {mode!r} {cause}; try one of {', '.join(MODES)}")
    if x.dtype not in FLOATS:
        raise InputError(f"a tensor of {x.dtype} cannot be quantised; convert it to float32, float16 or bfloat16")
    if mode not in LARGEST_CODES:
        if (by, axis, group_size) != (None, None, None):
            raise InputError(f"{mode} has fixed blocks; `by`, `axis` and `group_size` are for int8 and fp8")
        return [x.ndim]
    by = by or ("channel" if group_size is None else "group")
    if by not in ("tensor", "channel", "group"):
        raise InputError(f"by={by!r} is not known; try tensor, channel or group")
    if by == "group" and group_size is None:
        raise InputError("by='group' needs `group_size`")
    if by != "group" and group_size is not None:
        raise InputError(f"`group_size` is for by='group', but by is {by!r}; leave one of them out")
    if by != "channel" and axis is not None:
        raise InputError(f"`axis` is for by='channel', but by is {by!r}; leave one of them out")
    if axis is not None and not -x.ndim <= axis < x.ndim:
        raise InputError(f"a tensor of shape {list(x.shape)} has no axis {axis}")
    axes = list(range(x.ndim + 1 if by == "group" else x.ndim))
    if axis is not None:
        del axes[axis]
        return axes
    return axes if by == "tensor" else axes[-1:]


def encode(
    x: Tensor, mode: str, by: str | None = None, axis: int | None = None, group_size: int | None = None
) -> tuple[Tensor, ...]:
    """Returns the tensors of a `QuantizedTensor`."""
    axes = scale_axes(x, mode, by, axis, group_size)
    if has_values(x) and (bad := int(x.numel() - x.isfinite().count_nonzero())):
        raise InputError(f"{bad} of the tensor's values are NaN or infinite, and only finite ones can be quantised")
    wide = x.detach().float().contiguous()
    if mode in LARGEST_CODES:
        codes, scale = encode_scaled(in_blocks(wide, group_size), mode, axes)
        return codes.view(x.shape), scale
    if mode == "nvfp4":
        return _nvfp4(wide)
    layout = BLOCK_FORMATS[mode]
    assert layout.encode
    fields = layout.encode(in_blocks(wide, layout.values).view(-1, layout.values))
    return (torch.cat(fields, dim=1).view(bytes_shape(x.shape, mode)),)


def encode_scaled(x: Tensor, mode: str, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns the INT8 or FP8 codes of x, which is FP32, and their scales. The values along `axes` share a scale."""
    scale = exact_quotient(_largest(x, axes), LARGEST_CODES[mode])
    units = in_units(x, scale)
    codes = units.round().clamp(-127, 127).to(torch.int8) if mode == "int8" else to_e4m3(units)
    return codes, scale


def decode(q: QuantizedTensor) -> Tensor:
    if q.scale is None:
        layout = BLOCK_FORMATS[q.mode]
        values = layout.decode(*q.data.reshape(-1, layout.bytes).split(layout.fields, dim=1))
    elif q.tensor_scale is not None:
        codes = in_blocks(unpack(_swap_nibbles(q.data), 4, 1), NVFP4_BLOCK)
        values = from_e2m1(codes) * (to_fp32(q.scale) * q.tensor_scale)[..., None]
    else:
        values = to_fp32(as_scaled(q.data, q.scale)) * q.scale
    # Rounding can take the largest finite value a little further, which must not make it infinite.
    largest = torch.finfo(q.dtype).max
    return values.clamp(-largest, largest).to(q.dtype).reshape(q.shape)


def in_blocks(x: Tensor, size: int | None) -> Tensor:
    return x if size is None else x.unflatten(-1, (count_blocks(x.shape, size), size))


def as_scaled(codes: Tensor, scale: Tensor) -> Tensor:
    """Returns the codes in the shape that their scale broadcasts to."""
    if scale.ndim <= codes.ndim:
        return codes
    return codes.unflatten(-1, (scale.shape[-2], codes.shape[-1] // max(1, scale.shape[-2])))


def _largest(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns the largest absolute value over `axes`, which stay as axes of size 1."""
    if not axes:  # torch would take that to mean all axes.
        return x.abs()
    if not x.numel():  # amax refuses an empty axis, where a sum gives zeros.
        return x.sum(tuple(axes), keepdim=True)
    return x.abs().amax(tuple(axes), keepdim=True)


def _nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    blocks = in_blocks(x, NVFP4_BLOCK)
    tensor_scale = exact_quotient(_largest(x, range(x.ndim)), E4M3_MAX * E2M1[-1]).reshape(())
    scale = to_e4m3(in_units(exact_quotient(_largest(blocks, [-1]), E2M1[-1]), tensor_scale))
    codes = to_e2m1(in_units(blocks, scale.float() * tensor_scale)).flatten(-2)
    return _swap_nibbles(pack(codes, 4, 1)), scale.squeeze(-1), tensor_scale


def _swap_nibbles(data: Tensor) -> Tensor:
    """As in ComfyUI's files, NVFP4's even columns are in the high nibbles."""
    return data << 4 | data >> 4
