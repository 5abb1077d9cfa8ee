"""Cards that we have never held, simulated by what torch says of them."""

from types import SimpleNamespace

import pytest
import torch

from zimage.cuda import card
from zimage.ops.matmul.linear import _has_integer_product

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
    with_card(hip="7.0", gcnArchName=architecture)

    class OnTheGpu(torch.Tensor):
        is_cuda, device = True, GPU

    codes = torch.ones(32, 32, dtype=torch.int8).as_subclass(OnTheGpu)
    assert _has_integer_product(codes, codes) == has_it
