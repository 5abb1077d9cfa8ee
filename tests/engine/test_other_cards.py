"""Cards that we have never held, simulated by what torch says of them."""

import importlib
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny import paint, psnr
from torch.utils._python_dispatch import TorchDispatchMode

from zimage import Transformer, ZImagePipeline, devices, notices, ops
from zimage.cuda import card
from zimage.engine.advice import faster_mode
from zimage.engine.room import Room
from zimage.errors import NotEnoughMemoryError
from zimage.ops.matmul.linear import _has_integer_product
from zimage.request.model import ModelSpec
from zimage.service import opening

GIB, MIB = 1 << 30, 1 << 20
GPU = torch.device("cuda", 0)
CUDA_13 = ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"]


@pytest.fixture
def with_card(monkeypatch):
    def pretend(hip=None, **properties):
        monkeypatch.setattr(torch.version, "cuda", None if hip else "13.0")
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties))
        monkeypatch.setattr(card, "_card", card._card.__wrapped__)
        monkeypatch.setattr(card, "_imitated_sm", None)

    return pretend


@pytest.mark.parametrize(("architectures", "named"), [(CUDA_13, "cu126"), (["sm_50", "sm_60", *CUDA_13], "absent")])
def test_a_card_older_than_torchs_code_is_named_before_the_model_is_looked_for(
    zimage, with_card, monkeypatch, architectures, named
):
    with_card(name="GeForce GTX 1080", major=6, minor=1, multi_processor_count=20)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    result = zimage("generate", "-p", "a cat", "--model", "absent", "--device", "cuda:0")
    assert (bool(result.code), named in result.err) == (True, True)


@pytest.mark.parametrize(
    ("architecture", "has_it"), [("gfx1010", False), ("gfx1030", False), ("gfx1100", True), ("gfx942:xnack-", True)]
)
def test_a_radeon_without_hipblaslt_multiplies_int8_in_sixteen_bits(with_card, architecture, has_it):
    with_card(hip="7.0", name="Radeon", multi_processor_count=40, gcnArchName=architecture)

    class OnTheGpu(torch.Tensor):
        is_cuda, device = True, GPU

    codes = torch.ones(32, 32, dtype=torch.int8).as_subclass(OnTheGpu)
    assert _has_integer_product(codes, codes) == has_it


@pytest.fixture
def cpu_as(monkeypatch):
    """The CPU then takes the paths of an NVIDIA card, with the references in the kernels' place."""

    def pretend(name, sm):
        monkeypatch.setattr(card, "is_nvidia", lambda _: True)
        monkeypatch.setattr(card, "_card", lambda *_: card.Card(name, sm, 20))
        monkeypatch.setattr("zimage.loading.arithmetic.why_no_kernels", lambda _: None)
        monkeypatch.setattr("zimage.engine.advice.why_no_kernels", lambda _: None)
        monkeypatch.setattr(notices, "_told", set())

    return pretend


def test_a_t4_that_is_asked_for_bf16_draws_in_fused_fp16(cpu_as, folder, pipe, capsys):
    cpu_as("Tesla T4", 75)
    ours = ZImagePipeline.from_pretrained(folder, torch_dtype=torch.bfloat16).to("cpu")
    assert psnr(paint(ours), paint(pipe)) > 40
    assert (ours.dtype, ours.engine._model.placement.precision.fused_fp16) == (torch.float16, True)
    assert capsys.readouterr().err.count("has no bfloat16") == 1
    alone = Transformer.from_file(folder / "transformer", device="cpu", dtype=torch.bfloat16)
    assert alone.precision.fused_fp16
    assert alone.bfloat16().precision.fused_fp16
    cpu_as("NVIDIA GeForce RTX 3060", 86)
    assert ZImagePipeline.from_pretrained(folder, torch_dtype=torch.bfloat16).to("cpu").dtype == torch.bfloat16


def test_attention_in_bf16_before_sm80_never_holds_all_the_scores(cpu_as, monkeypatch):
    module, calls = importlib.import_module("zimage.ops.attention"), []
    q, k, v = torch.randn(3, 64, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected, attend = ops.attention(q, k, v), module.F.scaled_dot_product_attention

    def noting(queries, *rest, **options):
        calls.append((queries.shape[2], torch.backends.cuda.mem_efficient_sdp_enabled()))
        return attend(queries, *rest, **options)

    cpu_as("NVIDIA H100 as sm_75", 75)
    monkeypatch.setattr(module, "MAX_SCORES", 2 * 64 * 16)
    monkeypatch.setattr(module.F, "scaled_dot_product_attention", noting)
    torch.testing.assert_close(ops.attention(q, k, v), expected, atol=0.02, rtol=0)
    ops.attention(q.half(), k.half(), v.half())
    assert calls == [(32, False)] * 4 + [(64, True)]


@pytest.mark.parametrize(("has_flash", "scores"), [(False, [24 * 64, 24 * 64, 16 * 64] * 4), (True, [4 * 64 * 64])])
def test_a_radeon_attends_in_pieces_unless_torch_has_a_fused_kernel_for_it(monkeypatch, has_flash, scores):
    module, calls = importlib.import_module("zimage.ops.attention"), []
    q, k, v = torch.randn(64, 8, 16, generator=torch.Generator().manual_seed(0)).split([4, 2, 2], dim=1)
    expected, attend = ops.attention(q, k, v), module.F.scaled_dot_product_attention

    def noting(queries, keys, *rest, **options):
        calls.append(queries.shape[:3].numel() * keys.shape[2])
        return attend(queries, keys, *rest, **options)

    monkeypatch.setattr(module, "is_amd", lambda _: True)
    monkeypatch.setattr(module, "can_use_flash_attention", lambda _: has_flash)
    monkeypatch.setattr(module, "MAX_SCORES", 24 * 64)
    monkeypatch.setattr(module.F, "scaled_dot_product_attention", noting)
    torch.testing.assert_close(ops.attention(q, k, v), expected)
    assert calls == scores


class ProductTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(word in str(op) for word in ("mm.", "attention", "convolution")):
            self.seen.add(args[0].dtype)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("quant", [None, "int8"])
def test_a_gtx_16_keeps_sixteen_bit_weights_and_multiplies_in_fp32(cpu_as, folder, pipe, quant):
    cpu_as("NVIDIA GeForce GTX 1660 SUPER", 75)
    ours = ZImagePipeline.from_pretrained(folder, torch_dtype=torch.bfloat16, quant=quant).to("cpu")
    with ProductTypes() as products:
        picture = paint(ours)
    assert (ours.dtype, products.seen) == (torch.float16, {torch.float32})
    assert psnr(picture, paint(pipe)) > 40


@pytest.mark.parametrize(
    ("name", "sm", "emulates"),
    [
        ("NVIDIA GeForce GTX 1650 Ti with Max-Q Design", 75, True),
        ("NVIDIA GeForce MX450", 75, True),
        ("NVIDIA T1000 8GB", 75, True),
        ("Quadro T2000", 75, True),
        ("Tesla T4", 75, False),
        ("NVIDIA GeForce RTX 2060", 75, False),
        ("Quadro RTX 4000", 75, False),
        ("NVIDIA GeForce MX570", 86, False),
    ],
)
def test_turing_cards_without_tensor_cores_are_known_by_name(cpu_as, name, sm, emulates):
    cpu_as(name, sm)
    assert card.emulates_tensor_cores(GPU) == emulates
    assert bool(faster_mode(GPU)) == ("GeForce" in name and not emulates)


@pytest.fixture
def memory(with_card, monkeypatch):
    """A card of 8 GiB, as torch reports it. `others` is what other programs hold, and `ours` what torch does."""
    state = SimpleNamespace(others=GIB, ours=0, fraction=1.0)
    with_card(is_integrated=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (8 * GIB - state.others - state.ours, 8 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: state.ours)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: state.ours)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: state.fraction)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda part, _: setattr(state, "fraction", part))
    monkeypatch.setattr(devices, "_own_limits", {})
    return state


@pytest.mark.parametrize(
    ("system", "release", "spills"),
    [("Windows", "11", True), ("Linux", "6.6.87.2-microsoft-standard-WSL2", True), ("Linux", "6.8.0-azure", False)],
)
def test_windows_and_wsl_reserve_more_and_limit_only_our_own_process(memory, monkeypatch, system, release, spills):
    monkeypatch.setattr(devices, "platform", SimpleNamespace(system=lambda: system, release=lambda: release))
    room = 7 * GIB - (700 if spills else 256) * MIB
    devices.enforce_plan(GPU)
    assert (devices.capacity(GPU), memory.fraction) == (room, 1), "a host's process is left alone"

    engine = SimpleNamespace(description=SimpleNamespace(device=GPU))
    monkeypatch.setattr("zimage.engine.Engine.open", lambda _: engine)
    opening.open_engine(ModelSpec(device="cuda:1"))
    for others in (GIB, 5 * GIB, 0):
        memory.others = others
        devices.enforce_plan(GPU)
        assert devices.capacity(GPU) == room + GIB - others
        assert memory.fraction * 8 * GIB == (room + GIB - others if spills else 8 * GIB)

    opening.open_engine(ModelSpec(device="cuda:1", max_vram=2))
    devices.enforce_plan(GPU)
    assert (devices.capacity(GPU), memory.fraction) == (2 * GIB, 0.25)


def test_the_plan_is_enforced_before_each_picture(folder, monkeypatch):
    pipe, enforced = ZImagePipeline.from_pretrained(folder).to("cpu"), []
    monkeypatch.setattr(devices, "enforce_plan", enforced.append)
    for _ in range(2):
        enforced.clear()
        paint(pipe, output_type="latent")
        assert enforced


def test_the_room_follows_other_programs_and_not_our_own_tensors(memory):
    memory.ours = GIB  # The program that uses zimage has tensors of its own.
    room = Room(GPU, math.inf)
    planned = room.now()
    assert planned == 6 * GIB - 256 * MIB
    memory.ours, memory.others = 5 * GIB, GIB + 300 * MIB
    assert room.now(planned) == planned
    memory.others = 3 * GIB
    assert room.now(planned) == planned - 2 * GIB
    memory.others = 0
    assert room.now(planned) == planned + GIB
    assert Room(GPU, GIB).now() == GIB


def test_blocks_leave_a_shared_card_and_come_back(folder, monkeypatch):
    pipe = ZImagePipeline.from_pretrained(folder).to("cpu")
    expected, whole = paint(pipe), pipe.plan
    monkeypatch.setattr(Room, "now", lambda *_: 1000)
    with pytest.raises(NotEnoughMemoryError, match="free some memory"):
        paint(pipe)
    for room, streams in [(whole.resident_bytes, True), (whole.room, False)]:
        monkeypatch.setattr(Room, "now", lambda *_, room=room: room)
        assert np.array_equal(paint(pipe), expected)
        assert bool(pipe.plan.streamed_blocks) == streams
