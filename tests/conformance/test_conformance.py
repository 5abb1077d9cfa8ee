"""The checks catch planted faults, and `zimage ops` reports what they found."""

import csv
import io
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from zimage import ops
from zimage.conformance.checking import Outcome, check
from zimage.conformance.trials import trials
from zimage.errors import KernelError
from zimage.formats import codec

CPU = torch.device("cpu")


def with_fault(monkeypatch, op, reference):
    monkeypatch.setitem(ops.OPS, op.name, op)  # Declaring its copy replaces it.
    return replace(op, reference=reference)


def past_the_end(x):
    out = x.new_empty(x.shape).copy_(-x)
    out.as_strided([1], [1], out.storage_offset() + out.numel()).zero_()
    return out


def last_unwritten(x):
    out = x.new_empty(x.shape)
    out.view(-1)[:-1] = -x.flatten()[:-1]
    return out


def into_a_gap(source, destination):
    data = ops.core.operands.tensors_in(destination)[0]
    data.as_strided([1], [1], 0).fill_(3)
    return ops.convert.rows._cpy(source, destination)


def one_bit_off(*arguments):
    data, *scales = codec.encode(*arguments)
    data.view(torch.uint8).view(-1)[:1] ^= 1
    return data, *scales


@pytest.mark.parametrize(
    ("op", "reference", "case", "message"),
    [
        (ops.silu, lambda x: torch.nn.functional.silu(x) * 1.02, "to 150", "reference is off by 0.02"),
        (ops.gelu, torch.nn.functional.gelu, "[512", "reference is off by"),
        (ops.relu, lambda x: x.nan_to_num(0, torch.inf).relu(), "edges", "off by inf at [15]"),
        (ops.neg, past_the_end, "[10", "guard"),
        (ops.neg, last_unwritten, "[10", "off by inf at [2, 3, 4, 9]"),
        (ops.neg, torch.neg_, "[10", "an input"),
        (ops.cpy, into_a_gap, "to, strided", "a gap in a view"),
        (ops.quantize, one_bit_off, "ties", "differs from the oracle's: value 0"),
        (ops.get_rows, lambda x, ids, dtype: x[ids.clamp(0, 8)], "past the end", "there was no error"),
        (ops.gemm, lambda x, w, dtype: (x.half() @ w.half().T).to(dtype), "past every edge", "off by"),
    ],
)
def test_a_fault_fails(monkeypatch, op, reference, case, message):
    trial = next(t for t in trials(with_fault(monkeypatch, op, reference), CPU) if t.case.name.startswith(case))
    outcome, reason = check(trial, CPU)
    assert outcome == Outcome.FAILED
    assert message in reason


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), Outcome.NOT_RUN),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), Outcome.NOT_RUN),
        (KernelError("CUDA reports CUDA_ERROR_OUT_OF_MEMORY"), Outcome.NOT_RUN),
        (KernelError("CUDA reports CUDA_ERROR_ILLEGAL_ADDRESS"), Outcome.FAILED),
    ],
)
def test_a_full_card_is_not_taken_for_a_wrong_kernel(monkeypatch, error, expected):
    def reference(x):
        raise error

    assert check(next(trials(with_fault(monkeypatch, ops.relu, reference), CPU)), CPU).outcome == expected


def test_a_broken_import_is_not_taken_for_a_missing_oracle(monkeypatch):
    broken = with_fault(monkeypatch, ops.relu, lambda x: __import__("zimage.moved_away"))
    with pytest.raises(ImportError, match="moved_away"):
        check(next(trials(broken, CPU)), CPU)


def test_the_command_counts_each_outcome_apart(zimage, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    run = zimage("ops", "test", "--device", "cpu", "relu", "get_rows")
    assert run.code == 0
    assert "relu                27 passed, 3 not run\n" in run.out
    assert "not run: the oracle gguf is not installed" in run.out
    assert "not run: large cases need a GPU" in run.out


def test_a_failure_is_named_and_fails_the_command(zimage, monkeypatch):
    with_fault(monkeypatch, ops.relu, torch.abs)
    run = zimage("ops", "test", "--device", "cpu", "relu")
    assert run.code == 1
    assert "FAILED relu bf16: edges: the reference is off by" in run.out


@pytest.mark.parametrize(
    ("arguments", "message"), [(["test", "rellu"], "no op 'rellu'"), (["bench", "--device", "cpu"], "no kernels")]
)
def test_refusals(zimage, arguments, message):
    run = zimage("ops", *arguments)
    assert (run.code, run.out) == (2, "")
    assert message in run.err


def test_the_support_table(zimage):
    rows = {(row["op"], row["type"]): row for row in csv.DictReader(io.StringIO(zimage("ops", "support", "--csv").out))}
    assert {op for op, _ in rows} == set(ops.OPS)
    assert list(rows["gemm", "i8/i32"].values())[2:] == ["reference"] + ["kernel"] * 4 + ["reference"]
    assert list(rows["gemm", "bf16/bf16"].values())[2:] == ["reference"] * 2 + ["kernel"] * 3 + ["reference"]
    assert list(rows["attention", "bf16"].values())[2:] == ["reference"] * 4 + ["kernel", "reference"]
    on_amd = {op for (op, _), row in rows.items() if row["ROCm"] == "kernel"}
    assert on_amd == {name for name, op in ops.OPS.items() if op.portable}
    assert on_amd >= {"rms_affine", "qk_norm_rope", "swiglu", "group_norm", "add", "silu"}
    assert {row["CPU, MPS, MUSA"] for row in rows.values()} == {"reference"}
    assert "bf16/q4_k" in zimage("ops", "support", "get_rows").out


@pytest.mark.gpu
def test_bench_gives_rates_beside_torch_and_a_copy(zimage):
    out = zimage("ops", "bench", "relu").out.splitlines()
    assert [line.count("GB/s") for line in out] == [0, 3, 3, 3]


def test_nothing_is_registered_until_something_is_compiled():
    unwanted = {"zimage.ops.core.registered", "torch._dynamo"}
    program = f"import sys, zimage.pipeline.pipeline; assert not {unwanted} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
