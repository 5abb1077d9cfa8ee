"""A second implementation of each conversion, on packages that we did not write: gguf, ml_dtypes and NumPy."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zimage.formats.low_bits import PLANES
from zimage.formats.tensor import LARGEST_CODES, QuantizedTensor
from zimage.ops.add_dithered import COLUMN_STRIDE, FAINT_STEPS, PERIOD, ROW_STRIDE, STORED_NAMES
from zimage.ops.core.operands import Operand

F32 = np.float32


class OracleMissing(Exception):
    """An oracle's package is not installed. Any other failure to import is a fault."""


def _package(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        raise OracleMissing(f"the oracle {name} is not installed")
    return importlib.import_module(name)


def _gguf(mode: str) -> tuple[Any, Any]:
    gguf = _package("gguf")
    return gguf, gguf.GGMLQuantizationType[mode.upper()]


def _ml_dtype(name: str) -> Any:
    return getattr(_package("ml_dtypes"), name)


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().view(torch.uint8).numpy()


def _units(x: np.ndarray, scale: np.ndarray, largest: float) -> np.ndarray:
    return np.divide(x, scale, np.zeros_like(x), where=scale != 0).clip(-largest, largest)


def _peaks(x: np.ndarray, axes: Any) -> np.ndarray:
    return np.abs(x).max(axes, keepdims=True, initial=0)


def _e2m1(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return _units(x, scale, 6).astype(_ml_dtype("float4_e2m1fn")).view(np.uint8)


def _encode_blocks(blocks: np.ndarray, mode: str) -> np.ndarray:
    gguf, kind = _gguf(mode)
    if mode == "mxfp4":  # gguf breaks ties differently, and its log2 rounds up just below a power of two.
        peaks = _peaks(blocks, 1)
        scale = np.where(peaks > 0, np.frexp(peaks)[1] + 124, 0).clip(0).astype(np.uint8)
        codes = _e2m1(blocks, scale.view(_ml_dtype("float8_e8m0fnu")).astype(F32))
    elif mode == "iq4_nl":  # gguf cannot write it, so each value takes the nearest of gguf's levels, in float64.
        levels = np.array(gguf.quants.IQ4_NL.kvalues, np.float64)
        signed_peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
        scale = (signed_peaks / F32(-127)).astype(np.float16)
        inverse = _units(np.ones_like(scale, F32), scale.astype(F32), np.inf)
        codes = np.abs((blocks * inverse)[..., None] - levels).argmin(-1).astype(np.uint8)
    else:
        return gguf.quantize(blocks, kind)
    return np.concatenate([scale.view(np.uint8), codes[:, :16] | codes[:, 16:] << 4], axis=1)


def encode(
    x: Tensor, mode: str, by: str | None = None, axis: int | None = None, group_size: int | None = None
) -> tuple[Tensor, ...]:
    """Returns the same values as `codec.encode`. Their shapes may differ, and one-byte floats come as bytes."""
    values = x.float().contiguous().numpy()
    if mode in LARGEST_CODES:
        values = values.reshape(-1, group_size) if group_size else values
        shared_axes: Any
        if axis is not None:
            shared_axes = tuple(other for other in range(x.ndim) if other != axis % x.ndim)
        else:
            shared_axes = None if by == "tensor" else -1
        scale = _peaks(values, shared_axes) / F32(LARGEST_CODES[mode])
        units = _units(values, scale, LARGEST_CODES[mode])
        codes = (
            np.rint(units).astype(np.int8) if mode == "int8" else units.astype(_ml_dtype("float8_e4m3fn")).view("u1")
        )
        arrays = [codes, scale]
    elif mode == "nvfp4":
        blocks = values.reshape(-1, 16)
        outer = _peaks(blocks, None) / F32(448 * 6)
        scale = _units(_peaks(blocks, 1) / F32(6), outer, 448).astype(_ml_dtype("float8_e4m3fn"))
        codes = _e2m1(blocks, scale.astype(F32) * outer)
        arrays = [codes[:, 0::2] << 4 | codes[:, 1::2], scale.view(np.uint8), outer]
    else:
        with np.errstate(all="ignore"):
            arrays = [_encode_blocks(values.reshape(-1, 32), mode) if values.size else np.zeros(0, np.uint8)]
    return tuple(torch.from_numpy(np.asarray(array)) for array in arrays)


def decode(q: QuantizedTensor) -> Tensor:
    if not q.data.numel():
        return torch.empty(q.shape, dtype=q.dtype)
    data = _bytes(q.data)
    with np.errstate(all="ignore"):
        if q.scale is None:
            gguf, kind = _gguf(q.mode)
            values = gguf.dequantize(data, kind)
        elif q.tensor_scale is not None:
            codes = np.stack([data >> 4, data & 15], -1).view(_ml_dtype("float4_e2m1fn")).astype(F32)
            scale = _bytes(q.scale).view(_ml_dtype("float8_e4m3fn")).astype(F32) * q.tensor_scale.numpy()
            values = codes.reshape(-1, 16) * scale.reshape(-1, 1)
        else:
            codes = data.view(np.int8 if q.mode == "int8" else _ml_dtype("float8_e4m3fn")).astype(F32)
            values = (codes.reshape(*q.scale.shape[:-1], -1) if q.scale.ndim > data.ndim else codes) * q.scale.numpy()
    largest = torch.finfo(q.dtype).max
    return torch.as_tensor(values.clip(-largest, largest)).to(q.dtype).reshape(q.shape)


def _data(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else x.data


def _converted(x: Operand, like: Operand) -> Tensor:
    """Returns the data of x in the type or format of `like`."""
    if isinstance(like, Tensor):
        return x.to(like.dtype) if isinstance(x, Tensor) else decode(replace(x, dtype=like.dtype))
    if isinstance(x, QuantizedTensor) and x.mode == like.mode:
        return x.data
    values = x if isinstance(x, Tensor) else decode(replace(x, dtype=torch.float32))
    return encode(values, like.mode)[0].view(*x.shape[:-1], like.data.shape[-1])


def get_rows(source: Operand, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return _converted(source, torch.empty(0, dtype=dtype))[indices.long()]


def set_rows(destination: Operand, indices: Tensor, source: Tensor) -> Operand:
    _data(destination)[indices.long()] = _converted(source, destination)
    return destination


def cpy(source: Operand, destination: Operand) -> Operand:
    _data(destination).copy_(_converted(source, destination).clone())
    return destination


def _unpack_low_bits(data: Tensor, levels: Tensor, group_scales: Tensor, out: Tensor) -> Tensor:
    bits = len(levels).bit_length() - 1
    low_bits, _ = PLANES[bits]
    planes = np.split(np.unpackbits(data.numpy(), 1, bitorder="little"), [out.shape[1] * low_bits], 1)
    digits = np.concatenate([plane.reshape(*out.shape, plane.size // out.numel()) for plane in planes], 2)
    scales = group_scales.float().numpy().repeat(out.shape[1] // group_scales.shape[1], 1)
    values = levels.numpy()[digits @ (1 << np.arange(bits))] * scales
    return torch.from_numpy(np.rint(values).clip(-127, 127).astype(np.int8))


def _add_dithered(change: Tensor, weight: Tensor, scales: Tensor | None, first_row: int) -> tuple[Tensor, ...]:
    name = STORED_NAMES[weight.dtype]
    number = {"int8": np.int8, "f16": np.float16}.get(name) or _ml_dtype(str(weight.dtype).removeprefix("torch."))

    def steps(x: np.ndarray) -> np.ndarray:
        if name == "int8":
            return np.ones_like(x)
        numbers = _ml_dtype("finfo")(number)
        return np.ldexp(F32(1), np.frexp(np.abs(x).clip(F32(numbers.tiny)))[1] - 1 - numbers.nmant)

    stored, added = weight.float().numpy(), change.float().numpy()
    scale = old_scale = F32(1) if scales is None else scales.numpy()
    units = stored * old_scale + added
    if scales is not None:
        scale = np.maximum(old_scale, _peaks(units, 1) / F32(LARGEST_CODES[name]))
        units = units * (1 / scale)
    ratios = np.linalg.norm(added, axis=1) / np.linalg.norm(steps(stored) * old_scale, axis=1)
    for row in np.flatnonzero((ratios > 0) & (ratios < FAINT_STEPS)):
        across = (np.arange(units.shape[1]) * COLUMN_STRIDE / PERIOD % 1).astype(F32)
        dither = (F32((first_row + row) * ROW_STRIDE / PERIOD % 1) + across) % 1 - F32(0.5)
        units[row] = np.rint(units[row] / steps(units[row]) + dither) * steps(units[row])
    if scales is None:
        return (torch.from_numpy(units.astype(number).astype(F32)),)
    units = units.clip(-LARGEST_CODES[name], LARGEST_CODES[name])
    codes = np.rint(units).astype(number) if name == "int8" else units.astype(number).view("u1")
    return torch.from_numpy(codes), torch.from_numpy(scale)


# Each op that is judged by its bits has an oracle here.
ORACLES: dict[str, Callable[..., Any]] = {
    "add_dithered": _add_dithered,
    "unpack_low_bits": _unpack_low_bits,
    "quantize": encode,
    "dequantize": decode,
    "get_rows": get_rows,
    "set_rows": set_rows,
    "cpy": cpy,
}
