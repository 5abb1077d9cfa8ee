"""The quantisers, bit for bit against gguf and ml_dtypes, and their properties."""

import random

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

from zimage.errors import InputError
from zimage.formats.blocks import BLOCK_FORMATS, IQ4_LEVELS
from zimage.formats.numbers import pack, unpack
from zimage.quant import MODES, dequantize_tensor, from_blocks, quantize_tensor

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def awkward(peak):
    """Rows of noise at many sizes, zeros, a constant, equal peaks of both signs, and ties for codes up to `peak`."""
    x = normal(64, 64) * torch.logspace(-6, 3, 64)[:, None]
    x[0], x[1], x[2, :2] = 0, -3, torch.tensor([1.0, -1.0])
    x[32:] = (normal(32, 64) * peak).round().clamp(-4 * peak, 4 * peak) / 4
    x[32:, ::16] = peak
    x[48:, 1::16] = 0
    x[48:] = x[48:].abs()
    return x


def ggml_type(mode):
    return gguf.GGMLQuantizationType[mode.upper()]


def through(values, dtype):
    return np.asarray(values).astype(dtype).astype(np.float32)


@pytest.mark.parametrize(("mode", "peak"), [("q8_0", 127), ("q4_0", 8), ("q5_0", 16), ("q4_1", 15), ("q5_1", 31)])
def test_we_write_ggufs_bytes(mode, peak):
    x = awkward(peak)
    assert np.array_equal(quantize_tensor(x, mode).data, gguf.quantize(x.numpy(), ggml_type(mode)))


@pytest.mark.parametrize("mode", BLOCK_FORMATS)
def test_we_read_any_bytes_as_gguf_does(mode):
    values, size = gguf.GGML_QUANT_SIZES[ggml_type(mode)]
    data = np.random.default_rng(0).integers(0, 256, (300, 3 * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, ggml_type(mode))
    ours = dequantize_tensor(from_blocks(torch.from_numpy(data), mode, (300, 3 * values))).numpy()
    finite = np.isfinite(expected)
    if mode == "mxfp4":
        finite &= np.repeat(data[:, ::size] != 255, values, axis=1)  # That exponent is the format's NaN.
    assert finite.mean() > 0.9
    assert np.array_equal(ours[finite], expected[finite])


def test_mxfp4_rounds_as_ml_dtypes_under_ggufs_scales():
    x = awkward(6)
    q = quantize_tensor(x, "mxfp4")
    exponents = gguf.quantize(x.numpy(), ggml_type("mxfp4"))[:, ::17]
    assert np.array_equal(q.data[:, ::17], exponents)
    scale = np.repeat(exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32), 32, axis=1)
    assert np.array_equal(dequantize_tensor(q), through(x.numpy() / scale, ml_dtypes.float4_e2m1fn) * scale)


def test_nvfp4_is_two_roundings_of_ml_dtypes():
    x = awkward(6).clamp(-2688, 2688)
    x[3, 0] = 2688  # The tensor's scale is then 1, which keeps the ties.
    q, blocks = quantize_tensor(x, "nvfp4"), x.numpy().reshape(64, 4, 16)
    scale = through(np.abs(blocks).max(-1, keepdims=True) / 6, ml_dtypes.float8_e4m3fn)
    codes = np.divide(blocks, scale, np.zeros_like(blocks), where=scale > 0).astype(ml_dtypes.float4_e2m1fn)
    nibbles = codes.view(np.uint8).reshape(64, 32, 2)
    assert q.tensor_scale == 1
    assert np.array_equal(q.data, nibbles[..., 0] << 4 | nibbles[..., 1])
    assert np.array_equal(dequantize_tensor(q), (codes.astype(np.float32) * scale).reshape(64, 64))


def test_fp8_rounds_as_ml_dtypes():
    x = awkward(448)[32:]
    q = quantize_tensor(x, "fp8")
    assert (q.scale == 1).all()
    assert np.array_equal(q.data.view(torch.uint8), x.numpy().astype(ml_dtypes.float8_e4m3fn).view(np.uint8))


def test_int8_ties_go_to_even():
    assert quantize_tensor(torch.tensor([254.0, 1, 3, -5, -254])).data.tolist() == [127, 0, 2, -2, -127]


def test_iq4_nl_takes_the_nearest_level():
    x = awkward(127)
    q = quantize_tensor(x, "iq4_nl")
    scale = q.data.view(-1, 18)[:, :2].clone().view(torch.float16).float()
    nearest = (x.view(-1, 32, 1) - scale[..., None] * torch.tensor(IQ4_LEVELS)).abs().amin(-1)
    torch.testing.assert_close((dequantize_tensor(q) - x).abs().view(-1, 32), nearest)


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, (3, 4, 1)),
        ({"by": "tensor"}, (1, 1, 1)),
        ({"axis": 0}, (3, 1, 1)),
        ({"by": "channel", "axis": -1}, (1, 1, 10)),
        ({"group_size": 5}, (3, 4, 2, 1)),
    ],
)
def test_int8_is_within_half_a_step_of_each_scale(options, scales):
    x = normal(3, 4, 10) * normal(3, 4, 10, seed=1).exp()
    q = quantize_tensor(x, "int8", **options)
    assert q.scale.shape == scales
    grouped = (3, 4, 2, 5) if "group_size" in options else x.shape
    assert ((dequantize_tensor(q) - x).abs().view(grouped) <= 0.5001 * q.scale).all()
    assert (q.data.abs() == 127).sum() >= q.scale.numel()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", MODES)
def test_shape_and_type_come_back_from_any_view(mode, dtype):
    rng = random.Random(0)
    for seed in range(12):
        shape = [rng.choice([0, 1, 2, 5]) for _ in range(rng.randint(0, 2))] + [32 * rng.choice([0, 1, 1, 3])]
        x = normal(*shape, 2, seed=seed).to(dtype).requires_grad_()[..., 1]
        q = quantize_tensor(x, mode)
        back = dequantize_tensor(q)
        assert (back.shape, back.dtype) == (x.shape, dtype)
        assert torch.equal(back, dequantize_tensor(quantize_tensor(x.contiguous(), mode)))
        assert (back.float() - x).norm() <= (0.04 if "8" in mode else 0.2) * x.float().norm()


@pytest.mark.parametrize("mode", MODES)
def test_zeros_stay_and_the_least_values_stay_finite(mode):
    assert not dequantize_tensor(quantize_tensor(torch.zeros(2, 32), mode)).any()
    assert dequantize_tensor(quantize_tensor(normal(2, 32) * 1e-42, mode)).abs().max() < 1e-41


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", MODES)
def test_the_largest_values_survive_or_are_refused(mode, dtype):
    x = torch.tensor([1.0, -1.0] * 16, dtype=dtype) * torch.finfo(dtype).max
    if "_" in mode and dtype != torch.float16:  # GGUF's scales are FP16.
        with pytest.raises(InputError, match="65504"):
            quantize_tensor(x, mode)
    else:
        torch.testing.assert_close(dequantize_tensor(quantize_tensor(x, mode)), x, rtol=0.26, atol=0)


@pytest.mark.parametrize(
    ("x", "mode", "options", "message"),
    [
        (torch.ones(2, 33), "q4_0", {}, r"\[2, 33\] do not divide into blocks of 32"),
        (torch.ones(()), "nvfp4", {}, "blocks of 16"),
        (torch.ones(8), "int8", {"group_size": 0}, "blocks of 0"),
        (torch.tensor([1, torch.nan, -torch.inf]), "fp8", {}, "2 of .* NaN or infinite"),
        (torch.ones(256), "q4_k", {}, "can only be read"),
        (torch.ones(32), "int3", {}, "not known"),
        (torch.ones(32, dtype=torch.int32), "int8", {}, "torch.int32"),
        (torch.ones(32), "q8_0", {"axis": 0}, "fixed blocks"),
        (torch.ones(32), "int8", {"axis": 1}, "axis 1"),
        (torch.ones(32), "int8", {"by": "group"}, "needs `group_size`"),
        (torch.ones(32), "int8", {"by": "row"}, "'row' is not known"),
    ],
)
def test_bad_input(x, mode, options, message):
    with pytest.raises(InputError, match=message):
        quantize_tensor(x, mode, **options)


def test_bytes_that_do_not_fit_the_shape():
    with pytest.raises(InputError, match=r"needs 68 of torch.uint8, but the data is 67"):
        from_blocks(torch.zeros(67, dtype=torch.uint8), "q8_0", (2, 32))


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_bit_fields_round_trip(bits):
    data = torch.randint(256, (5, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(bits))
    for run in (1, 4, 32):
        assert torch.equal(pack(unpack(data, bits, run), bits, run), data)
