"""Nunchaku's files. To pack with its own code too, set NUNCHAKU_FOLDER to a checkout of nunchaku-ai/nunchaku."""

import functools
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import nunchaku_files
import pytest
import tiny
import torch
from nunchaku_files import LEVELS, nunchaku_file, quantized
from tiny import DEVICES, paint, placed, psnr

from zimage import Transformer, ZImagePipeline, ops
from zimage.checkpoint import reader
from zimage.checkpoint.containers import nunchaku
from zimage.checkpoint.containers.in_memory import header_of
from zimage.errors import CheckpointError
from zimage.formats.rotation import rotate

INT4, FP4 = LEVELS
QKV = "layers.0.attention.to_qkv"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its RoPE is not the published one, so a file draws right only if the config in its header is read."""
    sizes = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 1, "n_refiner_layers": 1, "rope_theta": 9.0}
    reference = tiny.make_reference(transformer=sizes, ffn_dim=768)
    reference.save_pretrained(folder := tmp_path_factory.mktemp("nunchaku"))

    def load(file, device="cpu", **options):
        return placed(ZImagePipeline.from_files(file, model=folder, **{"dtype": torch.float32} | options), device)

    @functools.cache
    def files(kind, rank, skip_refiners=False):
        tensors, metadata, dense = nunchaku_file(reference.transformer, kind, rank, skip_refiners=skip_refiners)
        name = f"turbo-{kind}-{rank}-{skip_refiners}"
        packed = nunchaku_files.save(folder / name, tensors, metadata)
        plain = nunchaku_files.save(folder / f"{name}-dense", dense, {"zimage.config": metadata["config"]})
        return SimpleNamespace(packed=packed, plain=plain, tensors=tensors, metadata=metadata)

    return SimpleNamespace(reference=reference, folder=folder, load=load, files=files)


@pytest.fixture(autouse=True)
def several_runs_a_tensor(monkeypatch):
    monkeypatch.setattr(reader, "CONVERTED_VALUES", 1)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(params=["formulas", "Nunchaku's own"])
def packer(request, monkeypatch):
    if request.param == "formulas":
        return nunchaku_files.Packer()
    if "NUNCHAKU_FOLDER" not in os.environ:
        pytest.skip("needs Nunchaku, in NUNCHAKU_FOLDER")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in ("nunchaku", "nunchaku.lora", "nunchaku.lora.flux"):  # Their __init__.py would import its kernels.
        package = ModuleType(name)
        package.__path__ = [str(Path(os.environ["NUNCHAKU_FOLDER"], *name.split(".")))]
        monkeypatch.setitem(sys.modules, name, package)
    return importlib.import_module("nunchaku.lora.flux.packer").NunchakuWeightPacker(bits=4)


def read_back(tensors):
    """Returns the packed form of q, k and v, run by run, as the loader gets it."""
    stored, _ = nunchaku.in_diffusers_terms(header_of({f"{QKV}.{name}": each for name, each in tensors.items()}))
    runs = {}
    with reader.Reader(torch.device("cpu")) as reading:
        for index, weight in enumerate(stored.values()):
            reading.each_run(weight, weight.shape[1], lambda rows, run, i=index: runs.update({(i, rows.start): run}))
    return [runs[place] for place in sorted(runs)]


@pytest.mark.parametrize(
    ("kind", "rows", "width", "rank", "has_row_factors"),
    [(INT4, 384, 512, 32, False), (INT4, 128, 384, 48, False), (FP4, 384, 256, 128, True), (FP4, 128, 128, 16, False)],
)
def test_every_value_comes_back_from_its_place(packer, kind, rows, width, rank, has_row_factors):
    torch.manual_seed(rank)
    tensors, expected = quantized(0.02 * torch.randn(3 * rows, width), kind, rank, packer, has_row_factors)
    runs = read_back(tensors)
    exact = torch.cat([rotate(run.low_bits.rotated(), run.group) for run in runs])
    torch.testing.assert_close(exact, expected, atol=1e-6, rtol=0)
    in_int8 = torch.cat([run.expand(torch.empty(run.rows.shape)) for run in runs])
    assert (in_int8 - expected).norm() < 0.01 * expected.norm()


def test_the_matrix_is_the_one_that_comfy_kitchen_multiplies_by():
    """Its input has four bits, so each token here is a single value, which those hold exactly."""
    eager = pytest.importorskip("comfy_kitchen.backends.eager.svdquant")
    unpermuted = SimpleNamespace(
        pack_weight=eager._pack_int4_row_major,
        pack_scale=lambda scales, group_size: scales.float().squeeze().t(),
        pack_lowrank_weight=lambda factor, down: factor.float().T if down else factor.float(),
    )
    layers = []
    for each in (unpermuted, nunchaku_files.Packer()):
        torch.manual_seed(0)
        layers.append(quantized(0.02 * torch.randn(384, 256), INT4, 32, each)[0])
    theirs, packed = layers
    x, scales, low_rank = eager.quantize_svdquant_w4a4(torch.eye(256), theirs["smooth_factor"], theirs["proj_down"])
    product = eager.scaled_mm_svdquant_w4a4(
        x, theirs["qweight"], scales, theirs["wscales"], low_rank, theirs["proj_up"]
    )
    ours = torch.cat([rotate(run.low_bits.rotated(), run.group) for run in read_back(packed)])
    torch.testing.assert_close(ours, product.T, atol=1e-6, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [(INT4, 32), (FP4, 16, True)], ids=str)
def test_a_file_stays_at_four_bits_and_multiplies_in_int8(model, options, device):
    files = model.files(*options)
    pipe = model.load(files.packed, device)
    with ops.trace() as calls:
        picture = paint(pipe)
    assert {"unpack_svdquant", "rms_affine_8bit"} <= {name for name, _ in calls}
    assert device == "cpu" or not [reason for name, reason in calls if name == "unpack_svdquant" and reason]
    assert np.array_equal(paint(pipe), picture)
    assert psnr(picture, paint(model.load(files.plain))) > 48 > psnr(picture, paint(model.reference))
    as_stored = sum(tensor.nbytes for name, tensor in files.tensors.items() if name.startswith("layers.0.feed_forward"))
    as_stored += sum(tensor.nbytes for name, tensor in files.tensors.items() if name.startswith("layers.0.attention."))
    assert pipe.plan.transformer.layers["layers.0"] < 1.35 * as_stored


@pytest.mark.parametrize("device", DEVICES)
def test_streaming_changes_nothing(model, device):
    file = model.files(INT4, 32).packed
    whole = model.load(file, device)
    streamed = tiny.squeezed(model.folder, device, 0, diffusion_model=file, dtype=torch.float32)
    assert np.array_equal(paint(streamed), paint(whole))
    assert streamed.plan.streams


def test_it_takes_a_lora_and_another_quant(model):
    files = model.files(INT4, 32)
    pipe, plain = model.load(files.packed), model.load(files.plain)
    before = paint(pipe)
    assert psnr(paint(model.load(files.packed, quant="q8_0")), paint(plain)) > 48
    for each in (pipe, plain):
        each.load_lora_weights(tiny.spelled(tiny.make_lora(model.reference)))
    assert psnr(paint(pipe), paint(plain)) > 48 > psnr(paint(pipe), before)
    pipe.unload_lora_weights()
    assert np.array_equal(paint(pipe), before)


def test_it_converts_to_a_file_for_other_programs(model, zimage):
    files = model.files(FP4, 16, True)
    assert zimage("convert", "--diffusion-model", files.packed, "--quant", "q8_0", "-o", "a.gguf").code == 0
    assert psnr(paint(model.load("a.gguf")), paint(model.load(files.plain))) > 48


def test_inspect_names_the_format(model, zimage):
    assert "21 Nunchaku INT4 of rank 32" in zimage("inspect", model.files(INT4, 32).packed).out
    assert "7 Nunchaku FP4 of rank 16" in zimage("inspect", model.files(FP4, 16, True).packed).out


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({f"{QKV}.smooth_factor": None}, {}, "to_qkv is quantised for Nunchaku, but lacks its smooth_factor"),
        ({f"{QKV}.proj_up": torch.ones(3)}, {}, "lacks the matrix proj_up"),
        ({f"{QKV}.proj_down": torch.ones(256, 16)}, {}, r"its proj_down is \[256, 16\] F32, not \[256, 32\]"),
        ({f"{QKV}.proj_up": torch.ones(768, 8)}, {}, "a rank of 8 is not whole tiles"),
        ({f"{QKV}.wzeros": torch.ones(4, 768)}, {}, "no place for the tensor layers.0.attention.to_qkv.wzeros"),
        ({f"{QKV}.weight": torch.ones(768, 256)}, {}, "also has a plain weight"),
        ({"layers.0.attention.to_k.weight": torch.ones(256, 256)}, {}, "it has both"),
        ({"transformer_blocks.0.mlp_fc1.wscales": torch.ones(1)}, {}, "none of the projections of Z-Image"),
        ({}, {"weight": {"dtype": FP4}}, r"its wscales is \[\d+, \d+\] BF16, not \[\d+, \d+\] F8_E4M3"),
        ({}, {"weight": {"dtype": "int8"}}, "quantised by 'svdquant' to 'int8'"),
        ({}, {"method": "awq"}, "quantised by 'awq'"),
        ({}, {"weight": 4}, "its settings have a bad value"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(model, tmp_path, changes, settings, message):
    files = model.files(INT4, 32)
    tensors = {name: tensor for name, tensor in (files.tensors | changes).items() if tensor is not None}
    metadata = {"quantization_config": files.metadata["quantization_config"] | settings}
    with pytest.raises(CheckpointError, match=message):
        Transformer.from_file(nunchaku_files.save(tmp_path / "bad", tensors, metadata))
