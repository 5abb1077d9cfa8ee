"""Quantising while loading."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import DEVICES, lacks_fp8, paint, psnr

from zimage import ZImagePipeline, ops
from zimage.bench import quality
from zimage.errors import InputError, NotFiniteError
from zimage.formats.rotation import rotate
from zimage.quant import QuantizedTensor
from zimage.request.model import QUANT_MODES

LARGE = {"width": 528, "height": 400}


def product_error(x, weight, mode, group):
    a, b = (QuantizedTensor(mode, t.shape, t.dtype, *ops.rotate_quantize(t, mode, group)) for t in (x, weight))
    exact = x.double() @ weight.double().T
    return (ops.linear(a, b) - exact).norm() / exact.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_the_rotation_tames_outliers(device):
    x, weight = torch.randn(2, 256, 1024, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    x[:, 5::97] *= 16
    with ops.policy(demand=device != "cpu"):
        rotated, unrotated = (product_error(x, weight, "int8", group) for group in (256, 1))
    assert rotated < 0.012
    assert unrotated > 3 * rotated


@pytest.mark.parametrize("group", [4, 16, 64, 256])
def test_the_rotation_is_its_own_inverse_and_not_sylvesters(group):
    matrix = rotate(torch.eye(group), group)
    assert torch.equal(rotate(matrix, group), torch.eye(group))
    assert (matrix[0, :4] * group**0.5).tolist() == [1, 1, 1, -1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("mode", "least"), [("int8", 36), ("fp8", 28), ("q8_0", 38), ("q4_0", 20)])
def test_each_mode_on_harsh_weights(harsh, device, mode, least):
    if mode == "fp8" and lacks_fp8(device):
        pytest.skip("needs a card with FP8")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    pipe, plain = (ZImagePipeline.from_pretrained(harsh.folder, dtype=dtype, quant=q).to(device) for q in (mode, None))
    assert least < psnr(paint(pipe), paint(harsh.reference)) < psnr(paint(plain), paint(harsh.reference))
    assert pipe.plan.transformer.largest_layer < 0.54 * plain.plan.transformer.largest_layer


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [True, False])
@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_the_kernels_run_and_are_as_exact_as_the_references(harsh, mode, hopper):
    if mode == "fp8" and lacks_fp8("cuda"):
        pytest.skip("needs a card with FP8")
    pipe, truth = ZImagePipeline.from_pretrained(harsh.folder, quant=mode).to("cuda"), paint(harsh.reference, **LARGE)
    with ops.policy(hopper=hopper), ops.trace() as calls:
        fast = paint(pipe, **LARGE)
    assert {("rms_affine_8bit", None), ("rotate_quantize", None), ("swiglu_gemm", None)} <= set(calls)
    assert not [reason for name, reason in calls if name in ("rms_affine_8bit", "rotate_quantize") and reason]
    with ops.policy(hopper=hopper):
        assert np.array_equal(paint(pipe, **LARGE), fast)
    with ops.policy(kernels=False):
        assert psnr(fast, truth) > psnr(paint(pipe, **LARGE), truth) - 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_weight_is_not_quantised_away(files, tensors, tmp_path, device):
    import tiny

    spoilt = tensors["diffusion_model"]["layers.1.attention.out.weight"].clone()
    spoilt[3, 7] = torch.nan
    path = tiny.save(tmp_path / "nan", tensors["diffusion_model"] | {"layers.1.attention.out.weight": spoilt})
    with pytest.raises(NotFiniteError, match="diffusion transformer"):
        paint(ZImagePipeline.from_files(**files | {"diffusion_model": path}, quant="int8").to(device))


@pytest.mark.parametrize("options", [{"quant": "int4"}, {"max_vram": 0}, {"max_vram": "8"}, {"max_vram": float("nan")}])
def test_bad_options_are_refused_before_any_download(options):
    with pytest.raises(InputError, match=next(iter(options))):
        ZImagePipeline.from_pretrained("nobody/nothing", **options)


def test_the_flag(zimage):
    generate = ["generate", "--model", "demo", "-p", "a red circle", "--seed", 1, "--device", "cpu"]
    assert "float32 with int8 on cpu" in zimage(*generate, "--quant", "int8", "-o", "a.png").err
    assert "int8" not in zimage(*generate, "-o", "b.png").err
    assert 35 < quality.psnr(Image.open("a.png"), Image.open("b.png")) < 100


def test_the_scores_are_scikit_images():
    metrics = pytest.importorskip("skimage.metrics")
    rng = np.random.default_rng(0)
    a = rng.integers(0, 200, (40, 50, 3), np.uint8)
    b = a // 2 + rng.integers(0, 50, a.shape, np.uint8)
    pictures = Image.fromarray(a), Image.fromarray(b)
    assert quality.psnr(*pictures) == pytest.approx(metrics.peak_signal_noise_ratio(a, b))
    assert quality.ssim(*pictures) == pytest.approx(metrics.structural_similarity(a, b, channel_axis=2))


def test_bench_quality(zimage):
    bench = ["bench", "--quality", "--model", "demo", "--device", "cpu", "--dtype", "float32", "--steps", 1]
    result = json.loads(zimage(*bench, "--json", "-W", 32, "-H", 32).out)
    assert tuple(result["modes"]) == (*QUANT_MODES, "int8 attention", "int8 + int8 attention", "progressive")
    assert result["modes"]["q8_0"]["psnr"] > result["modes"]["q4_0"]["psnr"] + 10
    assert Image.open(result["sheet"]).width == 36 * 12 + 4
    run = zimage(*bench, "--quant", "int8", "-o", "sheet.png")
    assert [line.split()[0] for line in run.out.splitlines()] == ["against", "int8", "sheet.png"]
