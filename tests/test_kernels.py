"""Every kernel against its reference, on the GPU. The kernel is demanded, so a fallback cannot pass for it."""

import math

import pytest
import torch

from zimage import ops
from zimage.cuda.card import card
from zimage.ops import main_loops
from zimage.ops.cases import Draw
from zimage.ops.tiles import TILES

pytestmark = pytest.mark.gpu
GEMMS = (ops.linear, ops.swiglu_gemm, ops.qkv_gemm)
MARGIN = 256


def variants():
    for op in ops.OPS.values():
        for case in op.cases:
            for dtype in op.dtypes:
                for loop in ("sm90", "sm80") if op in GEMMS else ("",):
                    name = "-".join(filter(None, [op.name, case.name, str(dtype).removeprefix("torch."), loop]))
                    yield pytest.param(op, case, dtype, loop, id=name, marks=[pytest.mark.large] * case.large)


@pytest.fixture(autouse=True)
def exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def run_guarded(op, arguments):
    """The kernel's outputs start as NaN, between margins that must stay NaN."""
    buffers = []

    def new_empty(like, shape, dtype=None):
        size = math.prod(shape) + 2 * MARGIN
        buffers.append(torch.full([size], math.nan, dtype=dtype or like.dtype, device=like.device))
        return buffers[-1][MARGIN:-MARGIN].view(shape)

    with pytest.MonkeyPatch.context() as patch, ops.policy(demand=True):
        patch.setattr(torch.Tensor, "new_empty", new_empty)
        result = op(*arguments)
    assert all(buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all() for buffer in buffers)
    return result


def check(op, case, dtype):
    def arguments():
        return case.arguments(Draw(torch.device("cuda", 0), dtype))

    def outputs(result):
        return [tensor.double().flatten(0, -2) for tensor in (result if isinstance(result, tuple) else [result])]

    got, again = outputs(run_guarded(op, arguments())), outputs(run_guarded(op, arguments()))
    with ops.policy(kernels=False):
        plain = outputs(op(*arguments()))
        exact = outputs(op(*(value.float() if isinstance(value, torch.Tensor) else value for value in arguments())))
    for ours, repeat, theirs, truth in zip(got, again, plain, exact, strict=True):
        assert ours.shape == truth.shape
        assert torch.equal(ours, repeat), "NaN, or a result that changes between runs"
        # Twice what PyTorch itself loses in this type, or FP32's rounding. Rows are judged too, so no bad one hides.
        lengths = truth.norm(dim=1) + 1e-3 * truth.norm(dim=1).mean()
        errors, allowed = (ours - truth).norm(dim=1) / lengths, (theirs - truth).norm(dim=1) / lengths
        assert errors.mean() <= 2 * allowed.mean() + 2e-6
        assert errors.max() <= 2 * allowed.max() + 2e-5, f"row {errors.argmax()}"


def require_hopper():
    if card(torch.device("cuda", 0)).sm != 90:
        pytest.skip("needs a Hopper card")


@pytest.mark.parametrize(("op", "case", "dtype", "loop"), list(variants()))
def test_kernel_matches_reference(op, case, dtype, loop):
    if loop == "sm90" or all(source.hopper_only for source in op.sources):
        require_hopper()
    if loop == "sm80" and card(torch.device("cuda", 0)).sm < 80:
        pytest.skip("needs SM80 or later")
    with ops.policy(hopper=loop != "sm80"):
        check(op, case, dtype)


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: str(tile.tokens))
@pytest.mark.parametrize("op", GEMMS, ids=lambda op: op.name)
def test_every_tile(op, tile, monkeypatch):
    require_hopper()
    monkeypatch.setattr(main_loops, "choose_tile", lambda *_: tile)
    for case in op.cases:
        if case.name.startswith(("past every edge", "several waves")):
            check(op, case, torch.bfloat16)
