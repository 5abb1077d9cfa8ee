"""What can be checked of the kernels with no GPU."""

import ctypes
import hashlib
import inspect
import itertools
import random
import re
import subprocess
import sys

import pytest
import torch
from tiny import ROOT

from zimage import ops
from zimage.conformance.trials import trials
from zimage.cuda import compiler
from zimage.cuda.compiler import Target
from zimage.errors import KernelError
from zimage.model import EIGHT_BIT_OPS, PICTURE_OPS
from zimage.ops.core.variants import Variant
from zimage.ops.matmul.tiles import band_rows, choose_tile, choose_tiling

needs_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")
SOURCES = list(dict.fromkeys(s for op in ops.OPS.values() for sources in op.sources.values() for s in sources))
SMALL = ops.relu.sources[Variant(torch.float32)][0]


ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)


def may_spill(source, sm):
    """SM90 and SM100 only emulate mma.sync in FP8, with registers that the loop does not have to spare."""
    return source.file == "gemm/sm75.cu" and ("OPERAND", "e4m3") in source.macros and sm in (90, 100)


def model_kernels_on_every_card():
    """Yields (source, sm) for all that a picture in BF16 or eight bits can load."""
    for op in (*PICTURE_OPS, *EIGHT_BIT_OPS):
        sources = [source for variant, each in op.sources.items() if variant.dtype == torch.bfloat16 for source in each]
        for source, sm in itertools.product(sources, ARCHITECTURES):
            # This is the slowest file to compile. SM86 gets the same machine code as SM89, and Hopper draws with
            # gemm/sm90.cu instead, so for those two cards the file's other variants are enough.
            is_redundant = source.file == "gemm/sm75.cu" and sm in (86, 90)
            if source.runs_on(sm) and not is_redundant:
                yield source, sm


def compilations():
    """Returns few pairs of (source, sm) that hold the model's kernels, every variant, and every file on every card."""
    pairs = list(dict.fromkeys(model_kernels_on_every_card()))
    in_model = {source for source, _ in pairs}
    for file in dict.fromkeys(source.file for source in SOURCES):
        sources = [source for source in SOURCES if source.file == file]
        uses = {sm: sum((source.file, each) == (file, sm) for source, each in pairs) for sm in ARCHITECTURES}
        for source in sources:
            if source not in in_model:
                sm = min((sm for sm in ARCHITECTURES if source.runs_on(sm) and not may_spill(source, sm)), key=uses.get)
                uses[sm] += 1
                pairs.append((source, sm))
        for sm in ARCHITECTURES:
            able = [source for source in sources if source.runs_on(sm)]
            if able and not uses[sm]:
                pairs.append((able[sm % len(able)], sm))
    return pairs


COMPILATIONS = compilations()


def test_every_variant_is_compiled_and_every_file_for_every_card():
    assert {source for source, _ in COMPILATIONS} == set(SOURCES)
    runnable = {(source.file, sm) for source in SOURCES for sm in ARCHITECTURES if source.runs_on(sm)}
    assert {(source.file, sm) for source, sm in COMPILATIONS} == runnable


@needs_nvrtc
@pytest.mark.parametrize(("source", "sm"), COMPILATIONS, ids=str)
def test_it_compiles_cleanly(source, sm, monkeypatch, cache):
    """The compiler's report is kept in pytest's cache, until a kernel, NVRTC or our call of it changes."""
    monkeypatch.setattr(compiler, "OPTIONS", [*compiler.OPTIONS, "--no-cache"])  # NVRTC's own cache keeps no report.
    inputs = source, sm, compiler.nvrtc_version(), compiler.sources_digest(), inspect.getsource(compiler)
    key = f"nvrtc/{hashlib.sha256(repr(inputs).encode()).hexdigest()}"
    if (log := cache.get(key, None)) is None:
        code, log = compiler.compile_source(source, Target(sm))
        assert code.startswith(b"\x7fELF")
        cache.set(key, log)
    assert may_spill(source, sm) or set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert not re.search("warning|Performance Loss", log), log


def test_every_kernel_file_belongs_to_an_op():
    files = {path.relative_to(compiler.KERNELS).as_posix() for path in compiler.KERNELS.rglob("*.cu")}
    assert files == {source.file for source in SOURCES}


@needs_nvrtc
def test_a_compile_error_carries_the_log():
    with pytest.raises(KernelError, match='"nonsense" is undefined'):
        compiler.compile_source(
            compiler.Source.of("rms_affine.cu", ELEMENT="nonsense", VALUES_PER_THREAD=16), Target(80)
        )


@needs_nvrtc
def test_a_struct_that_differs_from_its_twin_does_not_compile():
    class Indices(ctypes.Structure):
        _fields_ = [("wide", ctypes.c_int), ("values", ctypes.c_void_p)]

    with pytest.raises(KernelError, match="Indices::wide differs from Python's"):
        compiler.compile_source(compiler.Source.of("quant/indices.cu", Indices), Target(80))


@needs_nvrtc
def test_the_cache_is_shared_by_processes_and_mends_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program = f"""if True:
        from concurrent.futures import ThreadPoolExecutor
        from zimage.cuda.compiler import Source, Target, compiled
        assert len(set(ThreadPoolExecutor(4).map(compiled, [{SMALL!r}] * 4, [Target(80)] * 4))) == 1"""
    rivals = [subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) for _ in range(3)]
    assert [rival.wait() for rival in rivals] == [0, 0, 0]
    [entry] = (tmp_path / "zimage/kernels").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_source", lambda *_: pytest.fail("it was compiled again"))
        code = compiler.compiled(SMALL, Target(80))
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compiler.compiled(SMALL, Target(80)) == code
    assert entry.read_bytes().endswith(code)


@needs_nvrtc
def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    assert compiler.compiled(SMALL, Target(80)).startswith(b"\x7fELF")


@pytest.mark.parametrize("op", ops.OPS.values(), ids=lambda op: op.name)
def test_a_demanded_kernel_never_falls_back(op):
    arguments = next(t for t in trials(op, torch.device("cpu")) if not t.case.large).arguments(torch.device("cpu"))
    with ops.policy(demand=True), pytest.raises(KernelError, match="not an NVIDIA or AMD GPU"):
        op(*arguments)


def test_tiles_waste_little_at_any_multiple_of_32():
    rng = random.Random(0)
    for tokens in [4128, *(32 * rng.randint(100, 600) for _ in range(200))]:
        for rows in (3840, 11_520, 20_480):
            tile = choose_tile(tokens, rows, 132)
            pairs = -(-tokens // (2 * tile.tokens))
            assert -(-pairs * rows // 256 // 66) * tile.tokens * 132 <= 1.15 * tokens * rows // 256
            assert 1 <= band_rows(tokens, 3840, 2 * tile.tokens) <= pairs


@needs_nvrtc
def test_a_card_newer_than_nvrtc_gets_ptx():
    target = compiler.target_for(990)
    assert (target.ptx, compiler.target_for(89)) == (True, Target(89))
    assert f".target sm_{target.sm}".encode() in compiler.compile_source(SMALL, target)[0]


@pytest.mark.parametrize("multiprocessors", [28, 40, 82, 128, 170])
def test_mma_sync_tilings_keep_any_card_busy(multiprocessors):
    for tokens in (1056, 2336, 4128, 5216):
        for rows, depth in ((11_520, 3840), (3840, 3840), (20_480, 3840), (3840, 10_240)):
            tiling = choose_tiling(tokens, rows, depth, multiprocessors)
            assert tiling.tiles == -(-tokens // tiling.height) * rows // 256
            assert tiling.blocks >= 0.7 * multiprocessors
