"""GGUF's block formats. Each turns [blocks, values] in FP32 into [blocks, bytes], and back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zimage.errors import InputError
from zimage.formats.numbers import exact_quotient, from_e2m1, has_values, look_up, midpoints, pack, to_e2m1, unpack

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockFormat:
    values: int
    fields: tuple[int, ...]
    """The size in bytes of each field of a block, in the order that `decode` takes and `encode` returns."""
    decode: Callable[..., Tensor]
    encode: Callable[[Tensor], list[Tensor]] | None = None

    @property
    def bytes(self) -> int:
        return sum(self.fields)

    @property
    def alignment(self) -> int:
        return math.gcd(self.bytes, 4)


def _read_half(field: Tensor) -> Tensor:
    return field.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _write_half(x: Tensor) -> Tensor:
    if has_values(x) and x.half().isinf().any():
        raise InputError(
            f"a block needs a scale or minimum of {x.abs().max():g}, but this format stores those in FP16, "
            "which ends at 65504; try int8 or mxfp4"
        )
    return x.new_empty(x.shape, dtype=torch.float16).copy_(x).view(torch.uint8)  # An empty x may have strides of 0.


def _inverse(scale: Tensor) -> Tensor:
    """ggml multiplies by the inverse instead of dividing, which decides how ties round."""
    return scale.reciprocal().nan_to_num(posinf=0, neginf=0)


def _peak(x: Tensor) -> Tensor:
    """Returns each block's value that is furthest from 0, with its sign. In a tie, it is the first."""
    return x.gather(1, x.abs().argmax(1, keepdim=True))


def _encode_q8_0(x: Tensor) -> list[Tensor]:
    scale = exact_quotient(x.abs().amax(1, keepdim=True), 127)
    units = x * _inverse(scale)
    rounded = units.trunc() + (2 * units.frac()).trunc()  # Ties go away from zero.
    return [_write_half(scale), rounded.to(torch.int8).view(torch.uint8)]


def _write_codes(units: Tensor, bits: int) -> list[Tensor]:
    """Returns the field of low nibbles, preceded in a five-bit format by the field of fifth bits."""
    codes = units.clamp(0, (1 << bits) - 1).to(torch.uint8)
    nibbles = pack(codes, 4, 16)
    return [pack(codes >> 4, 1, 1), nibbles] if bits == 5 else [nibbles]


def _read_codes(*fields: Tensor) -> Tensor:
    nibbles = unpack(fields[-1], 4, 16)
    if len(fields) == 1:
        return nibbles.float()
    return (nibbles | (unpack(fields[0], 1, 1) << 4)).float()


def _encode_centred(bits: int, x: Tensor) -> list[Tensor]:
    middle = 2 ** (bits - 1)
    scale = exact_quotient(_peak(x), -middle)
    return [_write_half(scale), *_write_codes(x * _inverse(scale) + (middle + 0.5), bits)]


def _decode_centred(bits: int, scale: Tensor, *codes: Tensor) -> Tensor:
    return _read_half(scale) * (_read_codes(*codes) - 2 ** (bits - 1))


def _encode_ranged(bits: int, x: Tensor) -> list[Tensor]:
    least, most = x.aminmax(dim=1, keepdim=True)
    least = torch.where(x.signbit().any(1, keepdim=True), -least.abs(), least)  # So -0 is below 0 on any device.
    scale = exact_quotient(most - least, (1 << bits) - 1)
    return [_write_half(scale), _write_half(least), *_write_codes((x - least) * _inverse(scale) + 0.5, bits)]


def _decode_ranged(scale: Tensor, least: Tensor, *codes: Tensor) -> Tensor:
    return _read_half(scale) * _read_codes(*codes) + _read_half(least)


def _encode_iq4_nl(x: Tensor) -> list[Tensor]:
    scale = _write_half(exact_quotient(_peak(x), IQ4_LEVELS[0]))
    codes = torch.bucketize(x * _inverse(_read_half(scale)), midpoints(IQ4_LEVELS, x.device), out_int32=True)
    return [scale, pack(codes.to(torch.uint8), 4, 16)]


def _from_e8m0(exponent: Tensor) -> Tensor:
    """Returns 2 ** (exponent - 127), built from its bits. For an exponent of 0 that is a subnormal float."""
    return (exponent.int() << 23).clamp_min(1 << 22).view(torch.float32)


def _encode_mxfp4(x: Tensor) -> list[Tensor]:
    # The scale is 2 ** (e - 2), where e is the block's largest exponent, since E2M1's own largest exponent is 2.
    exponent = ((x.abs().amax(1, keepdim=True).view(torch.int32) >> 23) - 2).clamp_min(0).to(torch.uint8)
    return [exponent, pack(to_e2m1(x / _from_e8m0(exponent)), 4, 16)]


def _by_runs(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """A K-quant's 256 codes fall into equal runs, each with its own scale and perhaps offset."""
    runs = scales[..., None] * codes.unflatten(1, (scales.shape[1], 256 // scales.shape[1]))
    return (runs if offsets is None else runs - offsets[..., None]).flatten(1)


def _decode_q2_k(factors: Tensor, codes: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return _by_runs(unpack(codes, 2, 32), _read_half(scale) * (factors & 15), _read_half(offset) * (factors >> 4))


def _decode_q3_k(high: Tensor, low: Tensor, factors_low: Tensor, factors_high: Tensor, scale: Tensor) -> Tensor:
    factors = (unpack(factors_low, 4, 8) | unpack(factors_high, 2, 4) << 4).float() - 32
    return _by_runs((unpack(low, 2, 32) | unpack(high, 1, 32) << 2).float() - 4, _read_half(scale) * factors)


def _decode_q4_k_or_q5_k(scale: Tensor, offset: Tensor, a: Tensor, b: Tensor, c: Tensor, *codes: Tensor) -> Tensor:
    """A block has eight scales and eight offsets of 6 bits each, in three fields of four bytes. For j from 0 to 3:

    scale[j] = a[j] & 63, and scale[4 + j] has the top two bits of a[j] above the low nibble of c[j].
    offset[j] = b[j] & 63, and offset[4 + j] has the top two bits of b[j] above the high nibble of c[j].
    """
    scales = torch.cat([a & 63, ((a >> 6) << 4) | (c & 15)], dim=1)
    offsets = torch.cat([b & 63, ((b >> 6) << 4) | (c >> 4)], dim=1)
    nibbles = unpack(codes[-1], 4, 32)
    whole = nibbles if len(codes) == 1 else nibbles | unpack(codes[0], 1, 32) << 4
    return _by_runs(whole, _read_half(scale) * scales, _read_half(offset) * offsets)


def _decode_q6_k(low: Tensor, high: Tensor, factors: Tensor, scale: Tensor) -> Tensor:
    codes = (unpack(low, 4, 64) | unpack(high, 2, 32) << 4).float() - 32
    return _by_runs(codes, _read_half(scale) * factors.view(torch.int8))


def _decode_iq4_xs(scale: Tensor, factors_high: Tensor, factors_low: Tensor, codes: Tensor) -> Tensor:
    factors = (unpack(factors_low, 4, 1) | unpack(factors_high, 2, 1) << 4).float() - 32
    return _by_runs(look_up(IQ4_LEVELS, unpack(codes, 4, 16)), _read_half(scale) * factors)


BLOCK_FORMATS = {
    "q8_0": BlockFormat(32, (2, 32), lambda scale, codes: _read_half(scale) * codes.view(torch.int8), _encode_q8_0),
    "q4_0": BlockFormat(32, (2, 16), functools.partial(_decode_centred, 4), functools.partial(_encode_centred, 4)),
    "q5_0": BlockFormat(32, (2, 4, 16), functools.partial(_decode_centred, 5), functools.partial(_encode_centred, 5)),
    "q4_1": BlockFormat(32, (2, 2, 16), _decode_ranged, functools.partial(_encode_ranged, 4)),
    "q5_1": BlockFormat(32, (2, 2, 4, 16), _decode_ranged, functools.partial(_encode_ranged, 5)),
    "iq4_nl": BlockFormat(
        32, (2, 16), lambda scale, codes: _read_half(scale) * look_up(IQ4_LEVELS, unpack(codes, 4, 16)), _encode_iq4_nl
    ),
    "mxfp4": BlockFormat(
        32, (1, 16), lambda exponent, codes: _from_e8m0(exponent) * from_e2m1(unpack(codes, 4, 16)), _encode_mxfp4
    ),
    "q2_k": BlockFormat(256, (16, 64, 2, 2), _decode_q2_k),
    "q3_k": BlockFormat(256, (32, 64, 8, 4, 2), _decode_q3_k),
    "q4_k": BlockFormat(256, (2, 2, 4, 4, 4, 128), _decode_q4_k_or_q5_k),
    "q5_k": BlockFormat(256, (2, 2, 4, 4, 4, 32, 128), _decode_q4_k_or_q5_k),
    "q6_k": BlockFormat(256, (128, 64, 16, 2), _decode_q6_k),
    "iq4_xs": BlockFormat(256, (2, 2, 4, 128), _decode_iq4_xs),
}
