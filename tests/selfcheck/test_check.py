"""`zimage check`, on a CPU, on a simulated card with faults, and on a GPU."""

import functools
import itertools
import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from simulated_card import SimulatedCard
from tiny import ROOT

from zimage import ops
from zimage.engine import Engine
from zimage.errors import NotEnoughMemoryError
from zimage.loading.streaming import running_layer
from zimage.ops.core.judging import Failure
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.selfcheck import findings
from zimage.selfcheck.audit import Audit
from zimage.transformer.graphs import Graphs

QUICK = "check", "--model", "demo", "--device", "cpu", "--size", 32, "--steps", 1, "--quant", "int8"


@pytest.fixture
def few_cases(monkeypatch):
    monkeypatch.setattr(findings, "PICTURE_OPS", [ops.silu])
    monkeypatch.setattr(findings, "EIGHT_BIT_OPS", [])
    monkeypatch.setattr(findings, "trials", lambda *each, real=findings.trials: itertools.islice(real(*each), 1))


@pytest.fixture
def kernels(monkeypatch, few_cases):
    """Gives each op a kernel, which is its reference. Returns a function that spoils the results of one."""
    monkeypatch.setattr("zimage.ops.core.op.why_no_kernels", lambda _: None)

    def right(op, *args, **kwargs):
        with ops.policy(kernels=False):
            return op.reference(*args, **kwargs)

    for op in ops.OPS.values():
        monkeypatch.setitem(vars(op), "launch", functools.partial(right, op))
        monkeypatch.setitem(vars(op), "kernel_dtypes", {torch.float32})

    def spoil(op, change):
        monkeypatch.setitem(vars(op), "launch", lambda *args, **kwargs: change(right(op, *args, **kwargs)))

    return spoil


def test_the_demo_on_a_cpu_gets_a_report_with_no_prompt_or_path(zimage, tmp_path):
    folder = shutil.copytree(ROOT / "models/demo", tmp_path / "a secret project")
    run = zimage("check", "--model", folder, "--device", "cpu", "--size", 32, "--steps", 1, "--quant", "q4_0")
    assert (run.code, run.files) == (0, [])
    assert run.out.startswith("### zimage check: nothing is wrong\n")
    for expected in ("Kernels: none to compare", " passed\n", "% of its range", "| exact |", "| q4_0 |", " dB |"):
        assert expected in run.out
    assert not any(word in run.out for word in ("secret", tmp_path.name, "fisherman", "cat"))


def test_every_mode_has_its_loss_and_speed(zimage, few_cases):
    facts = json.loads(zimage(*QUICK[:-4], "--steps", 2, "--json").out)
    modes = facts["modes"]
    assert facts["problems"] == []
    assert modes["q8_0"]["psnr"] > modes["q4_0"]["psnr"] > 20
    assert all(mode["it_per_s"] > 0 for name, mode in modes.items() if name != "progressive")


def test_right_kernels_are_compared_in_every_block(zimage, kernels):
    run = zimage(*QUICK, "--json")
    exact, int8 = json.loads(run.out)["modes"].values()
    assert run.code == 0
    places = {(block["network"], block["block"]) for block in exact["blocks"]}
    assert {("text encoder", "layers.0"), ("diffusion transformer", "layers.1"), ("VAE", "")} < places
    assert {block["error"] for block in exact["blocks"] + int8["blocks"]} == {0}
    assert (exact["references"]["psnr"], exact["repeat_psnr"]) == (None, None)  # The pictures are equal.


@pytest.mark.parametrize("wrong", [0, torch.nan])
def test_one_wrong_row_in_one_block_is_named(zimage, kernels, wrong):
    def in_one_block(result):
        layer = running_layer.get()
        if layer and layer.name == "noise_refiner.0":
            result[-1] = wrong
        return result

    kernels(ops.swiglu_gemm, in_one_block)
    run = zimage(*QUICK)
    assert run.code == 1
    assert run.out.startswith("### zimage check: something is wrong\n")
    if wrong == 0:
        assert "in 1 of " in run.out
        assert "The first is diffusion transformer noise_refiner.0, whose swiglu_gemm is off by" in run.out
    else:
        assert "The exact mode drew no picture: NaN or infinity." in run.out


def test_a_wrong_kernel_of_an_inexact_mode_is_found(zimage, kernels):
    kernels(ops.rotate_quantize, lambda result: (result[0].roll(1, 1), result[1]))
    [problem] = json.loads(zimage(*QUICK, "--json").out)["problems"]
    assert problem.startswith("In the int8 mode")
    assert "rotate_quantize" in problem


def test_a_picture_that_does_not_repeat_is_a_problem(zimage, kernels):
    noise = random.Random(0)
    kernels(ops.conv, lambda result: result + noise.uniform(-0.1, 0.1))
    assert "one request gave two pictures" in zimage(*QUICK).out


def test_a_failed_case_is_a_problem(zimage, few_cases, monkeypatch):
    def fail(*_):
        raise Failure("it did not compile: /home/somebody else/kernels/a.cu(3): error")

    monkeypatch.setattr("zimage.conformance.checking._check", fail)
    run = zimage(*QUICK)
    assert run.code == 1
    assert "- A case failed: silu f32: [10, 5, 4, 3]: it did not compile: ...\n" in run.out


def test_a_kernel_that_gave_way_is_a_problem(zimage, few_cases, monkeypatch, tmp_path):
    monkeypatch.setattr(findings, "_run_cases", lambda _: {"counts": {}, "failures": []})
    SimulatedCard(monkeypatch, tmp_path)
    run = zimage(*QUICK)
    assert run.code == 1
    assert "- A kernel did not pass its proof, and is not used: rms_affine: " in run.out


def test_a_mode_that_does_not_fit_leaves_the_rest_of_the_report(zimage, few_cases, monkeypatch):
    def generate_many(engine, *arguments, real=Engine.generate_many):
        if not engine.description.quant:
            raise NotEnoughMemoryError
        return real(engine, *arguments)

    monkeypatch.setattr(Engine, "generate_many", generate_many)
    run = zimage(*QUICK)
    assert run.code == 1
    assert "| exact (too little memory) |" in run.out
    assert "| int8 | " in run.out


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (r"missing (Could not find module 'C:\Users\A B\nvrtc.dll')", "missing (Could not find module '..."),
        (r"failed: \\server\share\a.cu", "failed: ..."),
        ("missing (/opt/a b/libnvrtc.so: no such file)", "missing (..."),
        ("linear f16/fp8: gemm/sm75.cu did not compile", "linear f16/fp8: gemm/sm75.cu did not compile"),
    ],
)
def test_paths_are_left_out(reason, expected):
    assert findings.without_paths(reason) == expected


def test_the_peaks_from_fp32_are_those_that_fp16_stores(harsh, fused_fp16):
    def peaks(dtype):
        engine = Engine.open(ModelSpec(model=str(harsh.folder), device="cpu", dtype=dtype))
        with (audit := Audit()).watching():
            engine.generate(Request(prompt="a cat", width=32, height=32, steps=1, seed=0))
        assert engine.description.activation_dtype == getattr(torch, dtype)
        return audit.fp16_peaks

    estimated = peaks("float32")
    assert estimated == pytest.approx(peaks("float16"), rel=0.1)
    assert max(estimated.values()) > 65504 / 256


def test_a_reference_that_finds_the_card_full_is_counted_and_the_picture_goes_on(kernels, monkeypatch):
    def reference(x):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    monkeypatch.setitem(vars(ops.neg), "launch", torch.neg)
    monkeypatch.setitem(vars(ops.neg), "reference", reference)
    with (audit := Audit()).watching():
        assert ops.neg(torch.ones(1)) == -1
    assert audit.not_compared == 1


def test_no_graph_hides_calls_from_an_audit():
    graphs = Graphs(torch.device("cpu"))
    graphs.cache = SimpleNamespace(run=lambda *_: pytest.fail("a graph was used"))
    with Audit().watching():
        assert graphs.run(ops.neg, torch.ones(1)) == -1


def test_a_bad_size_is_refused_before_any_work(zimage):
    run = zimage("check", "--model", "demo", "--size", 0)
    assert (run.code, run.out) == (2, "")
    assert run.err.startswith("error: --size 0")


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--as-sm", 75, "--quant", "int8"]], ids=str)
def test_nothing_is_wrong_on_this_card(zimage, harsh, flags):
    run = zimage("check", "--model", harsh.folder, "--steps", 2, "--json", *flags)
    facts = json.loads(run.out)
    assert facts["problems"] == []
    assert facts["cases"]["counts"]["passed"] > 50
    assert len(facts["modes"]["exact"]["blocks"]) > 5
    assert facts["modes"]["exact"]["references"]["psnr"] > 25
