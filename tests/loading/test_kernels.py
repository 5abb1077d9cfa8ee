import pytest
import torch

from zimage.loading import kernels
from zimage.loading.arithmetic import precision_for
from zimage.model import PICTURE_OPS

OLDER = {"gemm/sm75.cu", "attention/wide_sm80.cu"}


@pytest.mark.parametrize(("is_hopper", "expected"), [(True, set()), (False, OLDER)])
def test_hopper_does_not_wait_for_older_cards_kernels(monkeypatch, is_hopper, expected):
    monkeypatch.setattr(kernels, "on_hopper", lambda _: is_hopper)
    device = torch.device("cpu")
    sources = kernels.kernel_sources(PICTURE_OPS, (), None, precision_for(device, torch.bfloat16, False), device)
    assert {source.file for source in sources} & OLDER == expected
