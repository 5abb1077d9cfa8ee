"""The proof passes our kernels, and catches copies of them that are wrong on purpose."""

import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from tiny import ROOT

from zimage import notices, ops
from zimage.conformance.trials import compile_ahead, trials
from zimage.cuda import compiler, launch, verdicts
from zimage.cuda.card import card
from zimage.cuda.graphs import capturing
from zimage.ops.core import proof
from zimage.ops.core.cases import OperandMaker
from zimage.ops.core.operands import tensors_in
from zimage.ops.core.variants import Variant

GPU = torch.device("cuda", 0)
FP16 = Variant(torch.float16)


class Fault(NamedTuple):
    op: str
    file: str
    right: str
    wrong: str
    hopper: bool = False


# In one of every 307 sums, the first warp is late, and the others do not wait for its part of the sum.
RACE = """
    static __device__ u32 blocks;
    if (__syncthreads_or(threadIdx.x == 0 && atomicAdd(&blocks, 1) % 307 == 306)) {
        if (threadIdx.x == 0) partials[0] = 0;
        __syncthreads();
        if (threadIdx.x < 32) __nanosleep(100000);
        if (threadIdx.x % 32 == 0) static_cast<volatile V*>(partials)[threadIdx.x / 32] = value;
        __syncwarp();
        return over_lanes(threadIdx.x % 32 < blockDim.x / 32 ? partials[threadIdx.x % 32] : V(0));
    }
"""
STORE = "if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;"
FAULTS = {
    "lanes of RoPE": Fault("qk_norm_rope", "qk_norm_rope.cu", "(x[i], lanes / 2)", "(x[i], lanes / 4)"),
    "lanes of mma.sync": Fault("linear", "gemm/sm75.cu", "row & 33 | row >> 2 & 6 | (row & 6) << 2", "row"),
    "last tile of mma.sync": Fault(
        "swiglu_gemm", "gemm/sm75.cu", "problem.tokens - tile.x), STRIP)", "problem.tokens - tile.x) - 1, STRIP)"
    ),
    "last tile of wgmma": Fault(
        "qkv_gemm", "gemm/sm90.cu", "problem.tokens - token);", "(problem.tokens - token) & ~7);", hopper=True
    ),
    "a handover": Fault("attention", "attention/schedule.cuh", "row_sum[1] = four[1]", "row_sum[1] = 0", hopper=True),
    "a rare race": Fault("rms_affine", "primitives/numbers.cuh", STORE, RACE + STORE),
}


def kernels_with(folder, file, changes):
    kernels = shutil.copytree(compiler.KERNELS, folder / "kernels")
    text = (kernels / file).read_text()
    for right, wrong in changes.items():
        assert text.count(right) == 1
        text = text.replace(right, wrong)
    (kernels / file).write_text(text)
    return kernels


def forget_kernels():
    for cached in (compiler.sources_digest, launch._library, launch._kernel, launch._proven_kernel):
        cached.cache_clear()
    verdicts._known.clear()
    notices._told.clear()


@pytest.fixture(params=FAULTS.values(), ids=FAULTS)
def fault(request, tmp_path, monkeypatch):
    """Compiles from a copy of the kernels that has the fault."""
    fault = request.param
    monkeypatch.setattr(compiler, "KERNELS", kernels_with(tmp_path, fault.file, {fault.right: fault.wrong}))
    forget_kernels()
    yield fault
    forget_kernels()


@pytest.fixture
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "driver_identity", lambda: str(tmp_path))
    monkeypatch.setattr(verdicts, "_known", {})
    launch._proven_kernel.cache_clear()


def test_each_fault_compiles(fault):
    source = next(each for each in ops.OPS[fault.op].sources[FP16] if each.hopper_only == fault.hopper)
    assert compiler.compile_source(source, compiler.Target(90))[0]


@pytest.mark.gpu
def test_a_wrong_kernel_gives_way(fault, capsys):
    if fault.hopper and card(GPU).sm != 90:
        pytest.skip("needs a Hopper card")
    op = ops.OPS[fault.op]
    with ops.policy(kernels=False):
        expected = op(*op.cases[0].arguments(OperandMaker(GPU, FP16)))
    for _ in range(2):
        with ops.policy(hopper=fault.hopper, autotune=False), ops.trace() as calls:
            got = op(*op.cases[0].arguments(OperandMaker(GPU, FP16)))
        [reason] = (reason for name, reason in calls if name == op.name)
        assert "off by" in str(reason) or "two runs differ" in str(reason)
        torch.testing.assert_close(tensors_in(got), tensors_in(expected), rtol=0.02, atol=0.05)
        line, *others = capsys.readouterr().err.splitlines()
        assert line.startswith(f"The {op.name} kernel did not pass")
        # A fused product's reference calls `linear`, whose kernel is compiled from the same faulty file.
        shares_the_fault = op.name.endswith("_gemm")
        assert [each.split()[1] for each in others] in ([], ["linear"] if shares_the_fault else [])
        forget_kernels()


@pytest.mark.gpu
@pytest.mark.parametrize("op", ops.OPS.values(), ids=lambda op: op.name)
def test_no_right_kernel_raises_an_alarm(op, monkeypatch):
    """It proves every source of the op that runs on this card."""
    compile_ahead([op], GPU)
    monkeypatch.setattr(verdicts, "verdict", lambda _: verdicts.PASSED)  # A case may need another kernel first.
    reached = set()
    for trial in {(each.variant, each.hopper): each for each in trials(op, GPU)}.values():
        for source in () if trial.why_unsupported(GPU) else trial.sources:
            if source.runs_on(card(GPU).sm) and source not in reached:
                with ops.policy(hopper=source.hopper_only):
                    reached |= {entry.source for entry in proof._run_cases(op, trial.variant, source, GPU)}
    assert reached == {s for sources in op.sources.values() for s in sources if s.runs_on(card(GPU).sm)}


@pytest.mark.gpu
def test_a_proof_waits_for_a_capture_to_end(no_verdicts):
    x = torch.linspace(-3, 3, 64, device=GPU)
    with ops.trace() as calls:
        with torch.cuda.stream(torch.cuda.Stream()), capturing(graph := torch.cuda.CUDAGraph()):
            captured = ops.relu(x)
        graph.replay()
        assert torch.equal(captured, ops.relu(x))
    assert [reason and "capture" in reason for _, reason in calls] == [True, None]


@pytest.mark.gpu
def test_a_proof_needs_little_memory_and_no_random_numbers(no_verdicts):
    arguments = {op: op.cases[0].arguments(OperandMaker(GPU, FP16)) for op in (ops.qkv_gemm, ops.attention_int8)}
    states = torch.get_rng_state(), torch.cuda.get_rng_state(GPU)
    before = torch.cuda.memory_allocated(GPU)
    torch.cuda.reset_peak_memory_stats(GPU)
    with ops.policy(autotune=False), ops.trace() as calls:
        for op, each in arguments.items():
            op(*each)
    assert set(calls) == {("qkv_gemm", None), ("attention_int8", None)}
    assert verdicts._known
    assert torch.cuda.max_memory_allocated(GPU) - before < 100 << 20
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state(GPU))))


@pytest.mark.parametrize("op", [ops.attention, ops.attention_int8], ids=lambda op: op.name)
def test_the_wait_for_a_handover_can_end_in_a_trap(op):
    source = next(each for each in op.sources[FP16] if each.hopper_only)
    ptx = compiler.compile_source(source, compiler.Target(90, ptx=True))[0].decode()
    assert "trap;" in ptx.partition("ld.acquire.gpu")[2]


@pytest.mark.gpu
def test_a_handover_that_never_comes_fails_once_and_does_not_hang(tmp_path):
    if card(GPU).sm != 90:
        pytest.skip("needs a Hopper card")
    changes = {"if (lane == 0) asm": "if (lane == 32) asm", "MAX_POLLS = 1 << 25": "MAX_POLLS = 1 << 18"}
    program = f"""if True:
        import pathlib, torch
        from zimage import ops
        from zimage.cuda import compiler
        compiler.KERNELS = pathlib.Path({str(kernels_with(tmp_path, "attention/schedule.cuh", changes))!r})
        print(ops.attention(*torch.ones(3, 64, 2, 128, dtype=torch.bfloat16, device="cuda")).mean().item())"""
    first, second = (
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120)
        for _ in range(2)
    )
    assert "the attention kernel crashed in its test" in first.stderr
    assert "The attention kernel did not pass" in second.stderr
    assert float(second.stdout) == 1
