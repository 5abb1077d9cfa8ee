"""AMD cards, with no card: the real hipRTC, and a simulated ROCm torch. test_amd_emulator.py runs the machine code."""

import ctypes
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import rocm
import torch
from code_objects import CodeObject
from rocm import ARCHITECTURES, needs_rocm, simulated_card
from tiny import ROOT, paint, psnr

from zimage import ZImagePipeline, devices, ops
from zimage.bench.timing import versions
from zimage.conformance.trials import trials
from zimage.cuda import card, compiler, hip, verdicts
from zimage.cuda.compiler import AMD, Source, Target
from zimage.engine.advice import why_slow
from zimage.errors import InputError, KernelBuildError
from zimage.ops.core.variants import FLOATS, Variant
from zimage.transformer.graphs import Graphs

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
FUSIONS = ops.rms_affine, ops.qk_norm_rope, ops.swiglu, ops.group_norm
NOT_PORTABLE = "the kernel is for NVIDIA cards"


def compilations():
    """Yields the fusions in every type, and in BF16 for every card. Each other op gets the next type and card."""
    cards, types = itertools.cycle(ARCHITECTURES), itertools.cycle(FLOATS)
    for op in rocm.PORTABLE_OPS:
        if op in FUSIONS:
            yield from ((op.sources[Variant(torch.bfloat16)][0], architecture) for architecture in ARCHITECTURES)
        for dtype in FLOATS if op in FUSIONS else [next(types)]:
            yield from zip(op.sources[Variant(dtype)], cards, strict=False)


@needs_rocm
@pytest.mark.parametrize(("source", "architecture"), dict.fromkeys(compilations()), ids=str)
def test_it_compiles_cleanly(source, architecture):
    with simulated_card(architecture):
        code, log = compiler.compile_source(source, card.card(GPU).target)
    code_object = CodeObject(code)
    assert (log, code_object.architecture) == ("", architecture)
    # A kernel's private segment is the memory that it spills to.
    facts = {(each[".wavefront_size"], each[".private_segment_fixed_size"]) for each in code_object.kernels.values()}
    assert facts == {(64 if architecture.startswith("gfx9") else 32, 0)}


@needs_rocm
def test_a_struct_that_differs_from_its_twin_does_not_compile():
    class Divisor(ctypes.Structure):
        _fields_ = [("magic", ctypes.c_uint64), ("divisor", ctypes.c_int64)]

    source = Source.of("primitives/indexing.cuh", Divisor)
    with simulated_card("gfx1100"), pytest.raises(KernelBuildError, match="Divisor::magic differs from Python's"):
        compiler.compile_source(source, Target(AMD, gfx="gfx1100"))


def test_the_cache_tells_cards_and_versions_of_hip_apart(monkeypatch):
    source, paths = ops.relu.sources[Variant(torch.float32)][0], set()
    for version, architecture in itertools.product(["6.4.1", "7.0.1"], ["gfx942:xnack-", "gfx942:xnack+"]):
        monkeypatch.setattr(hip, "version", lambda version=version: version)
        paths.add(compiler.cache_path(source, Target(AMD, gfx=architecture)))
    assert len(paths) == 4


@pytest.mark.parametrize(
    ("runtime", "rtc", "builtins"),
    [
        ("libamdhip64.so", "libhiprtc.so", "libhiprtc-builtins.so"),
        ("libamdhip64.so.7.1.70100", "libhiprtc.so.7", "libhiprtc-builtins.so.7"),
        ("amdhip64_7.dll", "hiprtc0702.dll", "hiprtc-builtins0702.dll"),
    ],
)
def test_the_libraries_are_those_that_torch_loaded_or_lie_beside_them(runtime, rtc, builtins, tmp_path):
    runtime, elsewhere = tmp_path / runtime, Path("elsewhere", rtc)
    with pytest.raises(OSError, match="has not loaded"):
        hip.library_paths([Path("[heap]"), elsewhere])
    with pytest.raises(OSError, match="several copies"):
        hip.library_paths([runtime, Path("elsewhere", runtime.name)])
    (tmp_path / builtins).touch()
    with pytest.raises(OSError, match="no hiprtc beside"):
        hip.library_paths([runtime])
    (tmp_path / rtc).touch()
    assert hip.library_paths([runtime]) == (runtime, tmp_path / rtc)
    assert hip.library_paths([tmp_path / builtins, elsewhere, runtime]) == (runtime, elsewhere)


@needs_rocm
def test_the_real_runtime_is_found_and_its_errors_are_named():
    """It needs a process of its own, since it may want a newer C++ library than torch has loaded here."""
    program = f"""if True:
        import ctypes
        ctypes.CDLL({str(rocm.LIBRARIES / "libamdhip64.so")!r})
        from zimage.cuda import hip
        print(hip.version())
        code, _ = hip.compile_text(b'extern "C" __global__ void nothing() {{}}', "nothing.cu", "gfx1100", [])
        hip.Module(code)"""
    no_card = os.environ | {"HIP_VISIBLE_DEVICES": "-1"}
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=no_card, capture_output=True, text=True)
    major_and_minor = ".".join(result.stdout.split(".")[:2])
    assert (rocm.LIBRARIES / "libamdhip64.so").resolve().name.startswith(f"libamdhip64.so.{major_and_minor}.")
    assert "KernelBuildError: HIP reports hipErrorNoDevice" in result.stderr


@pytest.fixture
def references_after_launches(monkeypatch):
    """An idle card computes nothing. So each launcher runs, and then its op's reference gives the result."""
    monkeypatch.setattr(verdicts, "verdict", lambda _: verdicts.PASSED)
    for op in rocm.PORTABLE_OPS:

        def launch(*args, launch=op.launch, reference=op.reference, **kwargs):
            launch(*args, **kwargs)
            return reference(*args, **kwargs)

        monkeypatch.setitem(vars(op), "launch", launch)


@needs_rocm
@pytest.mark.usefixtures("references_after_launches")
@pytest.mark.parametrize(
    ("architecture", "dtype", "quant"),
    [("gfx1030", torch.float16, None), ("gfx90a", torch.bfloat16, None), ("gfx90a", torch.bfloat16, "int8")],
)
def test_the_model_launches_the_fusions_around_torchs_products(architecture, dtype, quant, folder, pipe, capsys):
    with simulated_card(architecture) as runtime, ops.trace() as calls:
        assert devices.default_dtype(GPU, lambda: 0) == dtype
        assert (Graphs(GPU).cache, versions(GPU)["hip"], why_slow(GPU)) == (None, "7.0.51831", None)
        picture = paint(ZImagePipeline.from_pretrained(folder, torch_dtype=dtype, quant=quant).to("cpu"))
    assert psnr(picture, paint(pipe)) > 30
    ran = {name for name, reason in calls if reason is None}
    assert ran >= {op.name for op in FUSIONS}
    refused = {name: reason for name, reason in calls if reason}
    assert set(refused.values()) == {NOT_PORTABLE}
    assert set(refused) >= {"linear", "qkv_gemm", "swiglu_gemm", "attention", "conv"}
    assert not ran & set(refused)
    assert set(runtime.launched) >= {"rms_affine", "qk_norm_rope", "pointwise_runs", "group_sums", "group_apply"}
    assert "kernel" not in capsys.readouterr().err


@needs_rocm
def test_a_card_that_computes_nothing_fails_its_proofs_and_still_draws(folder, pipe, capsys):
    with simulated_card("gfx90a") as runtime, ops.trace() as calls:
        picture = paint(ZImagePipeline.from_pretrained(folder, torch_dtype=torch.bfloat16).to("cpu"))
    assert runtime.launched
    assert all(reason for _, reason in calls)
    assert psnr(picture, paint(pipe)) > 30
    assert "The rms_affine kernel did not pass its test on Idle Radeon" in capsys.readouterr().err


def test_no_other_op_is_compiled_or_launched():
    others = [op for op in ops.OPS.values() if op not in rocm.PORTABLE_OPS]
    with simulated_card("gfx90a") as runtime, ops.trace() as calls, pytest.MonkeyPatch.context() as patch:
        patch.setattr(hip, "compile_text", lambda *_: pytest.fail("hipRTC was asked"))
        for op in others:
            trial = next(t for t in trials(op, CPU) if t.sources and not (t.case.large or t.case.raises))
            assert trial.why_unsupported(GPU) == f"there is no {trial.variant} kernel for gfx90a"
            with pytest.MonkeyPatch.context() as inner:
                inner.setitem(vars(op), "reference", lambda *_: None)
                op(*trial.arguments(CPU))
    assert (set(calls), runtime.launched) == ({(op.name, NOT_PORTABLE) for op in others}, [])


@needs_rocm
@pytest.mark.parametrize("function", ["hipModuleLoadData", "hipModuleGetFunction"])
def test_a_kernel_that_does_not_load_gives_way_and_leaves_torch_no_error(function, capsys):
    x, cleared = torch.linspace(-3, 3, 64), []
    with simulated_card("gfx1100") as runtime:
        setattr(runtime, function, lambda *_: 209)
        runtime.hipGetErrorName = {209: b"hipErrorNoBinaryForGpu"}.get
        runtime.hipGetLastError = lambda: cleared.append(True)
        assert torch.equal(ops.relu(x), x.relu())
    assert (cleared, runtime.launched) == ([True], [])
    assert "A kernel cannot be used (HIP reports hipErrorNoBinaryForGpu)" in capsys.readouterr().err


def test_a_rocm_torch_without_its_libraries_says_so_and_never_asks_nvrtc(monkeypatch):
    monkeypatch.setattr(card, "nvrtc_version", lambda: pytest.fail("NVRTC was asked"))
    with simulated_card("gfx1100"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(hip, "_runtime", lambda: hip.library_paths([]))
        assert "hipRTC cannot be used (torch has not loaded amdhip64)" in why_slow(GPU)


def test_an_amd_card_imitates_no_nvidia_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with simulated_card("gfx90a"), pytest.raises(InputError, match="only be imitated on an NVIDIA"), card.imitating(80):
        pass


def test_musa_keeps_the_references():
    """torch_musa is torch's private backend, under the name musa."""
    assert "not an NVIDIA or AMD GPU" in card.why_no_kernels(torch.device("privateuseone", 0))
