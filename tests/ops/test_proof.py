"""A kernel proves itself before its first use. These tests simulate the card; test_proof_on_gpu.py uses a real one."""

import copy
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from simulated_card import SimulatedCard
from tiny import paint, psnr

from zimage import ZImagePipeline, accelerate, ops
from zimage.cuda import launch, verdicts
from zimage.cuda.compiler import Source
from zimage.errors import KernelBuildError, KernelError
from zimage.model import EIGHT_BIT_OPS, PICTURE_OPS
from zimage.ops.attention_schedule import Assignment
from zimage.ops.core import proof
from zimage.ops.core.cases import Case, OperandMaker
from zimage.ops.core.launching import multiprocessors
from zimage.ops.core.op import Op
from zimage.ops.core.operands import copied_to, tensors_in
from zimage.ops.core.variants import Variant
from zimage.ops.matmul import main_loops

CPU = torch.device("cpu")
TILE = 32
SOURCE, WIDE_SOURCE = Source.of("triple.cu"), Source.of("triple.cu", WIDE=1)
X = torch.linspace(-1, 1, 4 * 40).view(4, 40)


def right(x, out, _):
    out.copy_(3 * x)


def swaps_lanes(x, out, _):
    right(x, out, _)
    out[:, [0, 16]] = out[:, [16, 0]]


def skips_a_partial_tile(x, out, _):
    whole = x.shape[1] // TILE * TILE
    out[:, :whole] = 3 * x[:, :whole]


def overruns(x, out, _):
    right(x, out, _)
    out.as_strided([1], [1], out.storage_offset() + out.numel()).zero_()


def stops_after_one_wave(x, out, blocks):
    out[:blocks] = 3 * x[:blocks]


def racing(period):
    """Returns a kernel whose every `period`th run is off by the least that a value can be."""
    runs = iter(range(1, 10**6))

    def kernel(x, out, _):
        right(x, out, _)
        if next(runs) % period == 0:
            out.view(torch.int32)[0, 0] += 1

    return kernel


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    simulated = SimulatedCard(monkeypatch, tmp_path)
    simulated.kernels["triple"] = right
    return simulated


@pytest.fixture
def triple(gpu, monkeypatch):
    """A new op, which has nothing but its declaration."""

    def launcher(x):
        out = x.new_empty(x.shape)
        source = WIDE_SOURCE if x.shape[1] > 1000 else SOURCE
        launch.kernel(source, "triple", x.device)(1, 1, x, out, multiprocessors(x.device))
        return out

    cases = (
        Case("whole tiles", lambda make: (make.noise(3, 2 * TILE),)),
        Case("past a tile", lambda make: (make.rows(9, TILE + 1, strided=True),)),
        Case("too many values for a proof", lambda make: (make.noise(1000, 1000),)),
        Case("timed", lambda _: pytest.fail("a large case was made"), large=True),
    )
    monkeypatch.setitem(ops.OPS, "triple", None)
    return Op("triple", "", lambda x: 3 * x, launcher, {Variant(torch.float32): (SOURCE,)}, cases, lambda x: 3 * x)


def call(op, x=X):
    """Returns why the reference ran, or None if the kernel did. Either must give the right result."""
    with ops.trace() as calls:
        assert torch.equal(op(x), 3 * x)
    [(_, reason)] = calls.elements()
    return reason


def test_a_right_kernel_is_proven_once_and_silently(gpu, triple, capsys):
    assert call(triple) is None
    assert len(gpu.launched) > 20
    gpu.restart()
    assert [call(triple), call(triple)] == [None, None]
    assert len(gpu.launched) == 2
    assert capsys.readouterr().err == ""


def test_a_proven_kernel_never_looks_at_its_verdict_again(gpu, triple, monkeypatch):
    call(triple)
    monkeypatch.setattr(verdicts, "verdict", lambda _: pytest.fail("the verdict was looked up"))
    assert call(triple) is None


@pytest.mark.parametrize(
    ("kernel", "why"),
    [
        (swaps_lanes, '"whole tiles": the result is off by'),
        (skips_a_partial_tile, '"past a tile": the result is off by inf'),
        (overruns, "wrote outside its result"),
        (stops_after_one_wave, '"past a tile": the result is off by inf'),
        (racing(23), "two runs differ"),
    ],
)
def test_a_wrong_kernel_gives_way_with_one_line_in_every_process(gpu, triple, capsys, kernel, why):
    gpu.kernels["triple"] = kernel
    for _ in range(2):
        assert why in call(triple)
        assert why in call(triple)
        [line] = capsys.readouterr().err.splitlines()
        assert "The triple kernel did not pass its test on a simulated card" in line
        launches = len(gpu.launched)
        gpu.restart()
    assert launches == 0


@pytest.mark.parametrize("change", ["card", "driver", "compiler", "source", "damage"])
def test_a_verdict_holds_only_for_its_conditions(gpu, triple, monkeypatch, tmp_path, change):
    call(triple)
    gpu.restart()
    gpu.kernels["triple"] = swaps_lanes
    if change == "card":
        gpu.card = replace(gpu.card, name="another card")
    elif change == "driver":
        monkeypatch.setattr(verdicts, "driver_identity", lambda: "another driver")
    elif change == "compiler":
        monkeypatch.setattr("zimage.cuda.compiler.nvrtc_version", lambda: (99, 0))
    elif change == "source":
        monkeypatch.setattr("zimage.cuda.compiler.sources_digest", lambda: "edited")
    else:
        [verdict] = tmp_path.rglob("*.proof")
        verdict.write_bytes(b"\xffpass")
    assert "off by" in call(triple)


def test_drivers_differ_by_their_library(monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "LOADED_FILES", tmp_path / "maps")
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    (tmp_path / "System32").mkdir()
    identities = []
    for name, size in [("libcuda.so.570.86.15", 1), ("libcuda.so.570.124.06", 1), ("libamdhip64.so.6", 1)]:
        (tmp_path / name).write_bytes(bytes(size))
        (tmp_path / "maps").write_text(f"7f00-7f10 r-xp 00000000 08:01 42      {tmp_path / name}\n7f10-7f20 rw-p 0\n")
        identities.append(verdicts.driver_identity.__wrapped__())
    for size in (1, 2):
        (tmp_path / "System32/nvcuda.dll").write_bytes(bytes(size))
        identities.append(verdicts.driver_identity.__wrapped__())
    assert len(set(identities)) == 5


def test_a_lucky_pass_does_not_replace_a_failure(gpu, triple):
    gpu.kernels["triple"] = racing(23)
    call(triple)
    verdicts.record_pass(verdicts.Entry(SOURCE, "triple", gpu.card))
    gpu.restart()
    assert "two runs differ" in call(triple)


def test_a_cache_that_cannot_be_written_costs_one_proof_a_process(gpu, triple, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    call(triple)
    gpu.launched.clear()
    assert (call(triple), len(gpu.launched)) == (None, 1)


def test_nothing_is_proven_or_launched_unproven_during_a_capture(gpu, triple, capsys):
    gpu.is_capturing = True
    assert "capture" in call(triple)
    assert (gpu.launched, capsys.readouterr().err) == ([], "")
    gpu.is_capturing = False
    assert call(triple) is None
    gpu.restart()
    gpu.is_capturing = True
    assert call(triple) is None


def test_a_kernel_that_no_case_reaches_does_not_run(gpu, triple):
    assert "no small case" in call(triple, torch.ones(1, 1001))
    assert gpu.launched == []
    assert gpu.built == {WIDE_SOURCE}


def test_a_demanded_kernel_runs_with_no_proof(gpu, triple):
    with ops.policy(demand=True):
        assert (call(triple), len(gpu.launched)) == (None, 1)
    gpu.kernels["triple"] = swaps_lanes
    assert "off by" in call(triple)


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt(),
        torch.OutOfMemoryError("CUDA out of memory"),
        torch.AcceleratorError("CUDA error: out of memory"),
        KernelError("the CUDA driver reports CUDA_ERROR_OUT_OF_MEMORY"),
        KernelError("the HIP runtime reports hipErrorOutOfMemory"),
    ],
    ids=repr,
)
def test_an_interrupted_proof_gives_no_verdict(gpu, triple, error):
    def interrupted(*_):
        raise error

    gpu.kernels["triple"] = interrupted
    with pytest.raises(type(error)):
        call(triple)
    gpu.kernels["triple"] = swaps_lanes
    assert "off by" in call(triple)


def test_a_kernel_that_the_driver_refuses_gives_way(gpu, triple):
    def refused(*_):
        raise KernelError("the CUDA driver reports CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

    gpu.kernels["triple"] = refused
    assert "OUT_OF_RESOURCES" in call(triple)


def test_a_kernel_that_does_not_build_is_not_tried(gpu, triple, monkeypatch):
    def build(*_):
        raise KernelBuildError("triple.cu did not compile")

    monkeypatch.setattr(launch, "_kernel", build)
    monkeypatch.setattr(proof, "_prove", lambda *_: pytest.fail("it was tried"))
    assert call(triple) == "triple.cu did not compile"


def lose_the_card(*_):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nadvice")


def test_a_kernel_that_crashes_the_card_is_left_out_by_the_next_process(gpu, triple):
    def crash(*_):
        gpu.stream.synchronize = lose_the_card
        lose_the_card()

    gpu.kernels["triple"] = crash
    with pytest.raises(KernelError, match=r"illegal memory access was encountered\); start the program again"):
        call(triple)
    gpu.restart()
    assert "illegal memory access" in call(triple)


def test_an_earlier_crash_is_not_blamed_on_the_kernel(gpu, triple):
    gpu.stream.synchronize = lose_the_card
    with pytest.raises(torch.AcceleratorError):
        call(triple)
    gpu.stream.synchronize = lambda: None
    assert call(triple) is None


def test_threads_share_one_proof(gpu, triple, tmp_path, monkeypatch):
    call(triple)
    alone = len(gpu.launched)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    gpu.restart()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, [triple] * 4)) == [None] * 4
    assert len(gpu.launched) == alone + 3


def test_the_callers_modes_and_generators_are_left_alone(gpu, triple):
    before = torch.get_rng_state(), random.getstate()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert call(triple) is None
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_copies_keep_their_layout_and_what_they_share():
    x = torch.arange(60.0).view(6, 10)
    a, (b, number) = copied_to((x[1:, 2::3], (x.T, 7)), CPU)
    assert (a.stride(), a.storage_offset(), number) == ((10, 3), 12, 7)
    a[0, 0] = -1
    assert (b[2, 1], x[1, 2]) == (-1, 12)


def with_reference_results(op):
    """Returns a launcher that runs the op's own, and then gives the reference's results, as a right kernel would."""
    known = {}

    def launcher(*arguments):
        op.launch(*arguments)
        if id(arguments[0]) not in known:
            with ops.policy(kernels=False, demand=False), torch._C.DisableTorchFunction():
                known[id(arguments[0])] = arguments, op.reference(*arguments)
        return known[id(arguments[0])][1]

    return launcher


def one_source_of_each_kind(op):
    """Of the Hopper GEMM, it yields only one 16-bit tile that no small case would choose."""
    for variant, sources in op.sources.items():
        for source in sources:
            if source.file != "gemm/sm90.cu" or (("TOKENS", "160") in source.macros and not variant.other):
                yield source


@pytest.mark.parametrize("op", ops.OPS.values(), ids=lambda op: op.name)
def test_every_kernel_has_a_small_case_and_right_results_pass(gpu, monkeypatch, op):
    monkeypatch.setattr(proof, "ROUNDS", 0)
    monkeypatch.setattr(proof, "PLANS", [None])
    monkeypatch.setattr(verdicts, "verdict", lambda _: verdicts.PASSED)
    monkeypatch.setitem(ops.OPS, op.name, op)  # Declaring its copy replaces it.
    right_op = replace(op, launch=with_reference_results(op))
    for source in dict.fromkeys(one_source_of_each_kind(op)):
        with ops.policy(hopper=source.hopper_only):
            declaring = proof._variants_with(source, right_op)
            reached = any(proof._run_cases(each, kind, source, CPU) for each, kind in declaring if each is right_op)
        assert reached, f"no small case reaches {source}"


@pytest.mark.parametrize("op", [*PICTURE_OPS, *EIGHT_BIT_OPS, ops.attention_int8, ops.cpy], ids=lambda op: op.name)
def test_each_of_the_models_kernels_is_caught_if_it_does_nothing(gpu, op):
    variant = next(v for v, sources in op.sources.items() if v.dtype == torch.bfloat16 and sources)
    case = next(case for case in op.cases if case.only(variant) and not case.large)
    arguments = case.arguments(OperandMaker(CPU, variant))
    with ops.policy(kernels=False):
        expected = tensors_in(op(*copied_to(arguments, CPU)))
    with pytest.MonkeyPatch.context() as patch, ops.trace() as calls:
        patch.setattr(main_loops, "MIN_TOKENS", 0)
        torch.testing.assert_close(tensors_in(op(*arguments)), expected, rtol=0, atol=0)
    [reason] = (reason for name, reason in calls if name == op.name)
    assert "off by" in reason or "differs" in reason


def test_small_cases_take_the_paths_of_a_large_picture(gpu, monkeypatch):
    monkeypatch.setattr(proof._Attempt, "_judge", lambda *_: None)
    seen = Counter()
    plan, choose = Assignment.for_launch, main_loops.choose_tiling

    def for_launch(assignment, *arguments):
        seen["handovers"] += assignment.has_handovers
        return plan(assignment, *arguments)

    def choose_tiling(*arguments):
        tiling = choose(*arguments)
        seen.update({"splits": tiling.splits > 1, "waves": tiling.whole_waves > 1})
        return tiling

    monkeypatch.setattr(Assignment, "for_launch", for_launch)
    monkeypatch.setattr(main_loops, "choose_tiling", choose_tiling)
    for op in (ops.attention, ops.attention_int8):
        seen.clear()
        op(*torch.zeros(3, 8, 1, 128, dtype=torch.bfloat16))
        assert seen["handovers"]
    with ops.policy(hopper=False, autotune=False):
        ops.linear(*torch.zeros(2, 512, 8, dtype=torch.bfloat16))
    assert seen["splits"]
    assert seen["waves"]


@pytest.mark.parametrize("quant", [None, "int8"])
def test_a_card_on_which_every_kernel_is_wrong_draws_the_references_picture(gpu, capsys, quant):
    def draw():
        pipe = ZImagePipeline.from_pretrained("demo", torch_dtype=torch.bfloat16, quant=quant).to("cpu")
        return pipe("a red circle", num_inference_steps=1, generator=torch.Generator().manual_seed(0)).images[0]

    with ops.policy(kernels=False):
        expected = draw()
    assert draw().tobytes() == expected.tobytes()
    assert capsys.readouterr().err.count("The rms_affine kernel did not pass") == 1


def test_wrong_kernels_give_way_inside_a_host(gpu, reference, capsys):
    assert psnr(paint(accelerate(copy.deepcopy(reference))), paint(reference)) > 80
    assert "The rms_affine kernel did not pass" in capsys.readouterr().err
