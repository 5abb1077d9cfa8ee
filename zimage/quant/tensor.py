"""A tensor in fewer bits, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zimage.errors import InputError
from zimage.quant.blocks import FORMATS
from zimage.quant.numbers import E2M1, E4M3_MAX, from_e2m1, in_units, over, pack, to_e2m1, to_e4m3, unpack

LARGEST_CODES = {"int8": 127.0, "fp8": E4M3_MAX}
NVFP4_BLOCK = 16
MODES = (*LARGEST_CODES, "nvfp4", *(name for name, layout in FORMATS.items() if layout.encode))
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """docs/quantization.md gives each mode's layout. `shape` and `dtype` are those of the original."""

    mode: str
    shape: torch.Size
    dtype: torch.dtype
    data: Tensor
    scale: Tensor | None = None
    tensor_scale: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def quantize_tensor(
    x: Tensor, mode: str = "int8", *, by: str | None = None, axis: int | None = None, group_size: int | None = None
) -> QuantizedTensor:
    """`int8` and `fp8` take a scale `by` "tensor", "channel" or "group". The other modes have fixed blocks.

    A channel is a row, or an index along `axis`. A group is `group_size` neighbours in a row.
    """
    if mode not in MODES:
        cause = "can only be read" if mode in FORMATS else "is not known"
        raise InputError(f"mode {mode!r} {cause}; try one of {', '.join(MODES)}")
    if x.dtype not in DTYPES:
        raise InputError(f"a tensor of {x.dtype} cannot be quantised; convert it to float32, float16 or bfloat16")
    if bad := int(x.numel() - x.isfinite().sum()):
        raise InputError(f"{bad} of the tensor's values are NaN or infinite, and only finite ones can be quantised")
    wide = x.detach().float().contiguous()
    if mode in LARGEST_CODES:
        return QuantizedTensor(mode, x.shape, x.dtype, *_scaled(wide, mode, by, axis, group_size))
    if (by, axis, group_size) != (None, None, None):
        raise InputError(f"{mode} has fixed blocks; `by`, `axis` and `group_size` are for int8 and fp8")
    if mode == "nvfp4":
        return QuantizedTensor(mode, x.shape, x.dtype, *_nvfp4(wide))
    layout = FORMATS[mode]
    assert layout.encode
    blocks = _blocks(wide, layout.values)
    data = torch.cat(layout.encode(blocks.view(-1, layout.values)), dim=1)
    return QuantizedTensor(mode, x.shape, x.dtype, data.view(*x.shape[:-1], blocks.shape[-2] * sum(layout.fields)))


def from_blocks(data: Tensor, mode: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> QuantizedTensor:
    """Takes the bytes of a GGUF tensor as they are. `shape` is in torch's order, the reverse of GGUF's."""
    if mode not in FORMATS:
        raise InputError(f"mode {mode!r} is not a block format; try one of {', '.join(FORMATS)}")
    layout = FORMATS[mode]
    row_bytes = _count_blocks(shape, layout.values) * sum(layout.fields)
    needed = math.prod(shape[:-1]) * row_bytes
    if data.dtype != torch.uint8 or data.numel() != needed:
        raise InputError(f"{list(shape)} in {mode} is {needed} of torch.uint8, not {data.numel()} of {data.dtype}")
    return QuantizedTensor(mode, torch.Size(shape), dtype, data.reshape(*shape[:-1], row_bytes))


def dequantize_tensor(q: QuantizedTensor) -> Tensor:
    if q.scale is None:
        layout = FORMATS[q.mode]
        values = layout.decode(*q.data.reshape(-1, sum(layout.fields)).split(layout.fields, dim=1))
    elif q.tensor_scale is not None:
        codes = _blocks(unpack(_swap_nibbles(q.data), 4, 1), NVFP4_BLOCK)
        values = from_e2m1(codes) * (q.scale.float() * q.tensor_scale)[..., None]
    elif q.scale.ndim > q.data.ndim:
        values = q.data.float().unflatten(-1, (q.scale.shape[-2], -1)) * q.scale if q.data.numel() else q.data.float()
    else:
        values = q.data.float() * q.scale
    # Rounding can take the largest finite value a little further, which must not make it infinite.
    largest = torch.finfo(q.dtype).max
    return values.clamp(-largest, largest).to(q.dtype).reshape(q.shape)


def _count_blocks(shape: Sequence[int], size: int) -> int:
    if size < 1 or not shape or shape[-1] % size:
        raise InputError(
            f"the rows of {list(shape)} do not divide into blocks of {size}; pad them, or use int8 by channel"
        )
    return shape[-1] // size


def _blocks(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (_count_blocks(x.shape, size), size))


def _largest(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The largest size over `axes`, which stay as axes of 1. torch reads no axes as all, and refuses empty ones."""
    if not axes:
        return x.abs()
    return x.abs().amax(tuple(axes), keepdim=True) if x.numel() else x.sum(tuple(axes), keepdim=True)


def _scaled(x: Tensor, mode: str, by: str | None, axis: int | None, group_size: int | None) -> tuple[Tensor, Tensor]:
    by = by or ("channel" if group_size is None else "group")
    if by not in ("tensor", "channel", "group"):
        raise InputError(f"by={by!r} is not known; try tensor, channel or group")
    if (group_size is not None) != (by == "group") or (axis is not None and by != "channel"):
        raise InputError(
            f"by={by!r} does not suit these arguments: `axis` is for channel, and group needs `group_size`"
        )
    if axis is not None and not -x.ndim <= axis < x.ndim:
        raise InputError(f"axis {axis} is not one of a tensor of shape {list(x.shape)}")
    grouped = x if group_size is None else _blocks(x, group_size)
    axes = list(range(grouped.ndim))
    if axis is not None:
        del axes[axis]
    elif by != "tensor":
        axes = axes[-1:]
    scale = over(_largest(grouped, axes), LARGEST_CODES[mode])
    units = in_units(grouped, scale).reshape(x.shape)
    return units.round().clamp(-127, 127).to(torch.int8) if mode == "int8" else to_e4m3(units), scale


def _nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    blocks = _blocks(x, NVFP4_BLOCK)
    tensor_scale = over(_largest(x, range(x.ndim)), E4M3_MAX * E2M1[-1]).reshape(())
    scale = to_e4m3(in_units(over(_largest(blocks, [-1]), E2M1[-1]), tensor_scale))
    codes = to_e2m1(in_units(blocks, scale.float() * tensor_scale)).flatten(-2)
    return _swap_nibbles(pack(codes, 4, 1)), scale.squeeze(-1), tensor_scale


def _swap_nibbles(data: Tensor) -> Tensor:
    """As in ComfyUI's files, NVFP4's even columns are in the high nibbles."""
    return data << 4 | data >> 4
