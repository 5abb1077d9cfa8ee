"""Whole pictures on the kernels."""

import contextlib
import functools
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tiny import full_size, paint, psnr

from zimage import ZImagePipeline, notices, ops
from zimage.cuda import compiler, launch
from zimage.cuda.card import card, imitating
from zimage.engine import Observer
from zimage.errors import NotEnoughMemoryError
from zimage.model import PICTURE_OPS
from zimage.ops.core import autotune
from zimage.ops.core.cases import OperandMaker
from zimage.ops.core.variants import Variant
from zimage.request.request import Request

pytestmark = pytest.mark.gpu
# Enough tokens for our GEMMs, and not a multiple of 32.
LARGE = {"width": 528, "height": 400}


@pytest.fixture
def gpu(folder):
    return ZImagePipeline.from_pretrained(folder, dtype=torch.bfloat16).to("cuda")


def kernels_that_ran(calls):
    return {name for name, reason in calls if reason is None}


def test_float32_is_diffusers_picture(folder, reference, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with ops.trace() as calls:
        ours = paint(ZImagePipeline.from_pretrained(folder, dtype=torch.float32).to("cuda"), "一只猫")
    assert kernels_that_ran(calls) == {"rms_affine", "qk_norm_rope", "swiglu", "group_norm", "silu", "add", "scale"}
    assert psnr(ours, paint(reference, "一只猫")) > 90


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_on_harsh_weights(harsh, dtype):
    settings = LARGE | {"num_inference_steps": 8}
    pipe = ZImagePipeline.from_pretrained(harsh.folder, dtype=dtype).to("cuda")
    assert psnr(paint(pipe, **settings), paint(harsh.reference, **settings)) > 40
    assert pipe.engine._model.placement.precision.fused_fp16 == (dtype == torch.float16)


@pytest.mark.parametrize(("sm", "dtype"), [(75, "float16"), (80, "bfloat16"), (86, "float16"), (89, "bfloat16")])
def test_older_cards_draw_in_eight_bits_on_their_kernels(harsh, sm, dtype):
    if card(torch.device("cuda", 0)).sm < sm:
        pytest.skip("needs a newer card")
    with imitating(sm), ops.trace() as calls:
        pipe = ZImagePipeline.from_pretrained(harsh.folder, dtype=dtype, quant="int8", attention="int8").to("cuda")
        ours = paint(pipe, **LARGE)
        assert {"attention_int8", "qkv_gemm", "swiglu_gemm", "linear", "rms_affine_8bit"} <= kernels_that_ran(calls)
        assert not [reason for name, reason in calls if name in ("attention_int8", "rotate_quantize") and reason]
        with ops.policy(kernels=False):
            plain = paint(pipe, **LARGE)
    truth = paint(harsh.reference, **LARGE)
    assert psnr(ours, truth) > max(35, psnr(plain, truth) - 1.5)


def test_a_t4_that_is_asked_for_bf16_draws_in_fused_fp16(harsh):
    with imitating(75):
        pipe = ZImagePipeline.from_pretrained(harsh.folder, torch_dtype=torch.bfloat16).to("cuda")
        assert psnr(paint(pipe, **LARGE), paint(harsh.reference, **LARGE)) > 35
        assert pipe.engine._model.placement.precision.fused_fp16


@pytest.mark.parametrize("quant", [None, "int8"])
def test_a_gtx_16_draws_without_the_tensor_core_kernels(harsh, quant, monkeypatch):
    monkeypatch.setattr("zimage.cuda.card.TURING_WITHOUT_TENSOR_CORES", re.compile("as sm_75"))
    with imitating(75), ops.trace() as calls:
        ours = paint(ZImagePipeline.from_pretrained(harsh.folder, quant=quant).to("cuda"), **LARGE)
    assert "rms_affine" in kernels_that_ran(calls)
    assert not kernels_that_ran(calls) & {"linear", "qkv_gemm", "swiglu_gemm"}
    assert psnr(ours, paint(harsh.reference, **LARGE)) > 35


def test_eight_bit_attention_draws_in_a_type_that_has_no_kernel(folder, reference):
    with ops.trace() as calls:
        ours = paint(ZImagePipeline.from_pretrained(folder, dtype="float32", attention="int8").to("cuda"))
    assert "attention_int8" in {name for name, reason in calls if reason}
    assert psnr(ours, paint(reference)) > 35


def test_a_kernel_that_does_not_build_falls_back_with_one_line(folder, monkeypatch, capsys):
    expected = paint(ZImagePipeline.from_pretrained(folder).to("cuda"))
    monkeypatch.setattr(compiler, "OPTIONS", ["--no-such-option"])
    monkeypatch.setattr(notices, "_told", set())
    for name in ("_library", "_kernel", "_proven_kernel"):
        monkeypatch.setattr(launch, name, functools.cache(getattr(launch, name).__wrapped__))
    with ops.trace() as calls:
        assert psnr(paint(ZImagePipeline.from_pretrained(folder).to("cuda")), expected) > 35
    assert not kernels_that_ran(calls)
    assert capsys.readouterr().err.count("which is slower") == 1


def test_hopper_runs_every_kernel_by_default(gpu):
    if card(gpu.device).sm != 90:
        pytest.skip("needs a Hopper card")
    with ops.trace() as calls:
        paint(gpu, **LARGE)
    # The tiny VAE's one head is narrower than the published one, which the full-size test below has.
    assert kernels_that_ran(calls) == {op.name for op in PICTURE_OPS} - {"wide_attention"}


@pytest.mark.parametrize("hopper", [True, False])
def test_the_fast_path_is_as_exact_as_the_plain_one(gpu, folder, hopper, monkeypatch):
    monkeypatch.setattr(autotune, "kernel_wins", lambda *_: True)
    exact = ZImagePipeline.from_pretrained(folder, dtype=torch.float32).to("cuda")
    for tokens, size in [(31, LARGE), (32, {}), (33, LARGE), (65, {})]:
        prompt = "7" * (tokens - len(gpu.engine._model.checkpoint.tokenize("")))
        with ops.policy(kernels=False):
            truth, plain = paint(exact, prompt, **size), paint(gpu, prompt, **size)
        with ops.policy(hopper=hopper):
            assert psnr(paint(gpu, prompt, **size), truth) > psnr(plain, truth) - 1.5


def test_graphs_give_the_bytes_of_plain_calls_and_stay_bounded(gpu, monkeypatch):
    requests = [("7" * length, width) for length in (1, 30, 60) for width in (32, 528, 64, 80)]
    engine = gpu.engine._model.load()

    def draw_all():
        engine.prompts.forget()
        return [paint(gpu, prompt, width=width, height=400) for prompt, width in requests]

    with monkeypatch.context() as patch:
        patch.setattr(engine.graphs, "run", lambda function, *inputs: function(*inputs))
        plain = draw_all()
    held = []
    for _ in range(5):
        assert all(map(np.array_equal, draw_all(), plain))
        held.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
    assert len(engine.graphs.cache.graphs) == engine.graphs.cache.capacity
    # A prompt's graph is captured in every second round, so like is compared with like.
    assert held[3] <= held[1]
    assert held[4] <= held[2]


@pytest.mark.parametrize(
    ("quant", "max_vram", "graphed"), [("int8", None, True), ("int8", 4, False), (None, None, False)]
)
def test_a_large_step_is_a_graph_only_in_eight_bits_with_room(folder, monkeypatch, quant, max_vram, graphed):
    monkeypatch.setattr("zimage.transformer.transformer.LAUNCH_BOUND_WORK", 0)
    monkeypatch.setattr("zimage.transformer.transformer.ROOM_FOR_LARGE_GRAPHS", 4 << 30)
    pipe = ZImagePipeline.from_pretrained(folder, quant=quant, attention=quant, max_vram=max_vram).to("cuda")
    runner, picture = pipe.engine._model.load(), paint(pipe, **LARGE)
    assert any(key[0][0] is runner.networks.transformer.weights.dit for key in runner.graphs.cache.graphs) == graphed
    monkeypatch.setattr(runner.graphs, "run", lambda function, *inputs: function(*inputs))
    assert np.array_equal(paint(pipe, **LARGE), picture)


def test_a_new_size_compiles_nothing(folder, monkeypatch):
    # Other tests have loaded every kernel, which would hide one that loading leaves out.
    launch._library.cache_clear()
    launch._kernel.cache_clear()
    gpu = ZImagePipeline.from_pretrained(folder, dtype=torch.bfloat16).to("cuda")
    monkeypatch.setattr(launch, "compiled", lambda source, *_: pytest.fail(f"{source} was looked up after loading"))
    for width in (16, 496, 1040):
        assert paint(gpu, width=width, height=720).shape == (1, 720, width, 3)


def test_a_step_never_waits_for_the_gpu(gpu):
    class NoWaiting(Observer):
        @contextlib.contextmanager
        def sampling(self, device, steps):
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")

    gpu.engine.generate(gpu.engine.prepare(Request(**LARGE, steps=10, guidance=1)), NoWaiting())


def test_cuda_generators_other_streams_and_other_threads(gpu):
    noise = torch.randn(1, 16, 6, 10, generator=torch.Generator("cuda").manual_seed(1), device="cuda")
    expected = paint(gpu, latents=noise)

    def elsewhere():
        with torch.cuda.stream(torch.cuda.Stream()):
            return paint(gpu, generator=torch.Generator("cuda").manual_seed(1))

    with ThreadPoolExecutor(1) as pool:
        assert np.array_equal(pool.submit(elsewhere).result(), expected)


def test_a_new_thread_draws_a_shape_that_another_drew_once(gpu):
    """The threads live on, so that the later ones find no cuBLAS handle to inherit."""
    engine = gpu.engine._model.load()
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            engine.graphs.clear()
            engine.prompts.forget()
            expected = paint(gpu)
            engine.prompts.forget()
            thread = stack.enter_context(ThreadPoolExecutor(1))
            assert np.array_equal(thread.submit(paint, gpu).result(), expected)


def test_running_out_of_memory_leaves_the_pipeline_usable(gpu):
    before = paint(gpu)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 5e7) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(NotEnoughMemoryError, match="smaller size"):
            paint(gpu, width=4096, height=4096)
        assert np.array_equal(paint(gpu), before)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(("times", "runs_kernel"), [([1.0, 2.0], True), ([1.0, 1.0], False)])
def test_other_cards_keep_the_verdict_of_one_timing(times, runs_kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    draw, race, measured = OperandMaker(torch.device("cuda", 0), Variant(torch.float16)), autotune._time_in_turn, []
    monkeypatch.setattr(autotune, "_is_busy", lambda _: False)  # Other tests may be running.
    monkeypatch.setattr(
        autotune, "_time_in_turn", lambda *rivals: measured.append(race(*rivals)) or [[t] for t in times]
    )
    for _ in range(2):
        monkeypatch.setattr(autotune, "_verdicts", {})  # As in a new process.
        with ops.policy(hopper=False), ops.trace() as calls:
            ops.linear(draw.rows(600, 256), draw.weight(256, 256))
        assert bool(kernels_that_ran(calls)) == runs_kernel
    assert len(measured) == 1
    assert min(map(min, measured[0])) > 0


def test_info_runs_the_kernels(zimage):
    assert "rms_affine    kernel" in zimage("info").out


@pytest.mark.large
def test_the_full_size_model_is_as_exact_as_the_plain_one():
    if torch.cuda.mem_get_info()[0] < 64 << 30:
        pytest.skip("needs 64 GiB for the model in FP32 and BF16")
    settings = {"width": 512, "height": 512, "output_type": "latent"}
    fast, exact = full_size("bfloat16"), full_size("float32")
    with ops.policy(kernels=False):
        truth, plain = paint(exact, **settings), paint(fast, **settings)
    assert (paint(fast, **settings) - truth).norm() < 1.1 * (plain - truth).norm() < 0.1 * truth.norm()
    with ops.trace() as calls:
        decoded = fast.engine.decode(truth[0])
    assert ("wide_attention" in kernels_that_ran(calls)) == (card(fast.device).sm >= 80)
    with ops.policy(kernels=False):
        true_picture, plain_picture = exact.engine.decode(truth[0]), fast.engine.decode(truth[0])
    assert (decoded - true_picture).norm() < 1.1 * (plain_picture - true_picture).norm()
