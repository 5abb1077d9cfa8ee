"""Every declared case, as `zimage ops test` runs it. On a GPU the kernel is demanded, so a fallback fails."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from zimage import ops
from zimage.conformance.checking import Outcome, check
from zimage.conformance.trials import compile_ahead, trials
from zimage.cuda.card import card, is_nvidia
from zimage.cuda.graphs import capturing
from zimage.errors import InputError
from zimage.formats.tensor import WRITTEN_BLOCKS
from zimage.model import EIGHT_BIT_OPS, PICTURE_OPS
from zimage.ops.core.cases import OperandMaker
from zimage.ops.core.operands import tensors_in
from zimage.ops.core.variants import Variant
from zimage.ops.matmul import main_loops
from zimage.ops.matmul.tiles import tiles_for, tilings
from zimage.quant import dequantize_tensor, quantize_tensor

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def on_gpu(all_trials):
    """Returns a parameter for each trial. With no GPU, one skipped entry stands for all the trials of an op."""
    if not (torch.cuda.is_available() and is_nvidia(GPU)):
        counts = Counter(trial.op.name for trial in all_trials)
        marks = [pytest.mark.gpu, pytest.mark.skip(reason="needs an NVIDIA GPU")]
        return [pytest.param(None, id=f"{name}, {count} cases", marks=marks) for name, count in counts.items()]
    parameters = []
    for trial in all_trials:
        marks = [pytest.mark.gpu, pytest.mark.large] if trial.case.large or trial.case.huge else [pytest.mark.gpu]
        parameters.append(pytest.param(trial, id=str(trial), marks=marks))
    return parameters


def expect_a_pass(trial, device):
    outcome, reason = check(trial, device)
    if outcome in (Outcome.UNSUPPORTED, Outcome.NOT_RUN):
        pytest.skip(reason)
    assert outcome == Outcome.PASSED, reason


@pytest.fixture(scope="module")
def compiled():
    compile_ahead(ops.OPS.values(), GPU)


@pytest.mark.parametrize(
    "trial", [t for op in ops.OPS.values() for t in trials(op, CPU) if not (t.case.large or t.case.huge)], ids=str
)
def test_reference(trial):
    expect_a_pass(trial, CPU)


@pytest.mark.parametrize("trial", on_gpu(t for op in ops.OPS.values() for t in trials(op, GPU) if t.sources))
def test_kernel(trial, compiled):
    expect_a_pass(trial, GPU)


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
class TestEightBitAttention:
    def attend(self, device, q, k, v):
        with ops.policy(demand=device != CPU):
            return ops.attention_int8(*(x.to(device, torch.float16) for x in (q, k, v))).float().cpu()

    def test_a_mean_in_the_values_costs_no_precision(self, device):
        q, k, v = torch.randn(3, 200, 2, 128, generator=torch.Generator().manual_seed(0))
        errors = [(self.attend(device, q, k, v + mean) - mean - ops.attention(q, k, v)).norm() for mean in (0, 3)]
        assert errors[1] < 1.1 * errors[0]

    @pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
    @pytest.mark.parametrize("operand", range(3))
    def test_what_is_not_finite_is_not_hidden(self, device, operand, bad):
        heads = torch.randn(3, 200, 2, 128, generator=torch.Generator().manual_seed(0))
        heads[operand, 130, 1, 7] = bad
        first, second = self.attend(device, *heads).chunk(2, dim=1)
        assert first.isfinite().all()
        assert not second.isfinite().all()


AWKWARD_PRODUCTS = [
    trial
    for op in ops.OPS.values()
    for trial in trials(op, CPU)
    if any(source.file == "gemm/sm90.cu" for source in trial.sources)
    and trial.case.name.startswith(("past every edge", "several waves"))
]


@pytest.mark.parametrize("trial", on_gpu(trial for trial in AWKWARD_PRODUCTS if "edge" in trial.case.name))
def test_every_tiling_of_mma_sync(trial, compiled, monkeypatch):
    """Tries the tilings of a small card and a large one. In INT8 all must give the same bits, since sums are exact."""
    trial = replace(trial, hopper=card(GPU).sm != 90)
    shapes, results = [], []
    with monkeypatch.context() as patch:
        patch.setattr(main_loops, "choose_tiling", lambda *shape: shapes.append(shape) or tilings(*shape)[0])
        expect_a_pass(trial, GPU)
    candidates = {each for count in (4, 170) for each in tilings(*shapes[0][:3], count)}
    assert any(each.splits > 2 and each.whole_waves > 1 for each in candidates)
    for tiling in candidates:
        monkeypatch.setattr(main_loops, "choose_tiling", lambda *_, tiling=tiling: tiling)
        with ops.policy(demand=True, hopper=False):
            results.append(trial.op(*trial.arguments(GPU)))
        if "int8" not in str(trial.variant):
            expect_a_pass(trial, GPU)
    assert "int8" not in str(trial.variant) or all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("trial", on_gpu(AWKWARD_PRODUCTS))
def test_every_tile(trial, compiled, monkeypatch):
    if card(GPU).sm != 90:
        pytest.skip("needs a Hopper card")
    operand_bytes = 1 if trial.variant.other in ("int8", "fp8") else trial.variant.dtype.itemsize
    for tile in tiles_for(operand_bytes, normalises=trial.op is ops.qkv_gemm):
        monkeypatch.setattr(main_loops, "choose_tile", lambda *_, tile=tile: tile)
        expect_a_pass(trial, GPU)


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
class TestAsALibrary:
    def test_gradients_flow(self, device):
        x = torch.linspace(-2, 2, 16, device=device, requires_grad=True)
        ops.mul(ops.silu(x), x).sum().backward()
        torch.testing.assert_close(x.grad, torch.autograd.grad((torch.nn.functional.silu(x) * x).sum(), x)[0])

    def test_torchs_habits_get_a_message_with_the_shapes(self, device):
        x = torch.ones(2, 4, 64, 128, dtype=torch.bfloat16, device=device)
        rows = x[0, 0]
        for call, shapes in [
            (lambda: ops.attention(x, x, x), r"\[2, 4, 64, 128\]"),
            (lambda: ops.linear(rows, rows, rows[:, 0]), r"not \[64\]; add any bias"),
            (lambda: ops.attention(x[0], x[0, :, :, :64], x[0]), r"\[4, 64, 64\]"),
            (lambda: ops.linear(rows, rows, None), r"not None; add any bias"),
            (lambda: ops.linear(rows, rows.T), r"\[64, 128\] and the weight \[128, 64\]"),
        ]:
            with pytest.raises(InputError, match=shapes):
                call()

    def test_xielu_is_transformers(self, device):
        from transformers.activations import XIELUActivation

        x = torch.linspace(-20, 20, 1001, device=device)
        theirs = XIELUActivation(alpha_p_init=0.7, alpha_n_init=1.3, dtype=torch.float32).to(device)
        torch.testing.assert_close(ops.xielu(x=x, alpha_n=1.3, alpha_p=0.7), theirs(x).detach())

    def test_any_views_give_what_dense_tensors_do(self, device):
        generator = torch.Generator().manual_seed(0)

        def pick(*options):
            return options[torch.randint(len(options), (), generator=generator)]

        def view(shape, dtype):
            order = torch.randperm(len(shape), generator=generator).tolist()
            x = torch.randn([2 * shape[axis] + 8 for axis in order], generator=generator).to(device, dtype)
            x = x.movedim(list(range(len(shape))), order)
            return x[tuple(pick(slice(n), slice(8, 8 + n), slice(1, 1 + 2 * n, 2)) for n in shape)]

        for _ in range(200):
            shape = [pick(1, 2, 4, 12, 32) for _ in range(pick(1, 2, 3))]
            dtype = pick(torch.float32, torch.float16, torch.bfloat16)
            x, y = view(shape, dtype), view([pick(1, n, n) for n in shape], dtype)
            destination = view(shape, pick(torch.float32, torch.float16))
            with ops.policy(demand=device != CPU):
                assert torch.equal(ops.sub(x, y), x - y)
                assert torch.equal(ops.cpy(x, destination), x.to(destination.dtype))

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_inside_torch_compile(self, device, dynamic):
        def model(x, weight, table, cache, ids):
            rows = ops.get_rows(table, ids)
            _, y = ops.rms_affine(ops.add(x, rows), weight[0].float(), 1e-5)
            y = ops.xielu(ops.geglu(ops.gemm(y, weight)), alpha_n=2.0) + 1
            ops.set_rows(cache, ids, ops.cpy(y.sin(), torch.empty_like(y)))
            return dequantize_tensor(quantize_tensor(y, "int8", group_size=16))

        def run(function, tokens):
            torch.manual_seed(0)
            x, weight, table = (torch.randn(n, 64).to(device, torch.bfloat16) for n in (tokens, 128, 20))
            cache, ids = quantize_tensor(table, "q8_0"), torch.arange(tokens, device=device)
            with ops.trace() as calls:
                return function(x, weight, quantize_tensor(table, "q4_0"), cache, ids), cache.data, calls

        torch._dynamo.reset()
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        for tokens in (5, 7, 7):
            (*ours, calls), (*expected, plain_calls) = run(compiled, tokens), run(model, tokens)
            assert all(map(torch.equal, ours, expected))
        assert calls == plain_calls

    @pytest.mark.parametrize("op", ops.OPS.values(), ids=lambda op: op.name)
    def test_every_op_compiles_whole(self, device, op):
        trial = next(t for t in reversed([*trials(op, CPU)]) if not (t.case.large or t.case.huge or t.case.raises))
        torch._dynamo.reset()
        ours = torch.compile(lambda *args: op(*args), backend="aot_eager", fullgraph=True)(*trial.arguments(device))
        got, expected = (tensors_in(result) for result in (ours, op(*trial.arguments(device))))
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda x: ops.silu(x.int()), "torch.int32, but must be a tensor of floats"),
            (lambda x: ops.mul(x, 2.0), "use ops.scale"),
            (lambda x: ops.swiglu(x[:, 1:]), "cannot be split into two halves"),
            (lambda x: ops.gemm(x, x.T), "give a and b.T"),
            (lambda x: ops.gemm(x.half(), x.bfloat16()), "try f32 to f32, f16 to f16"),
            (lambda x: ops.gemm(*[x.byte().repeat(1, 2000)] * 2), "could overflow int32"),
            (lambda x: ops.get_rows(x, x[0]), "convert them to torch.int32"),
            (lambda x: ops.get_rows(quantize_tensor(x), x[0].long()), "int8 is not a block format"),
            (lambda x: ops.set_rows(x, x[0, :2].long(), x), r"\[4, 32\], but \[2, 32\] is needed"),
            (lambda x: ops.cpy(x, x.T), r"\[32, 4\] is needed"),
        ],
    )
    def test_bad_arguments(self, device, call, message):
        with pytest.raises(InputError, match=message):
            call(torch.ones(4, 32, device=device))


STEP_OPS = *PICTURE_OPS, *EIGHT_BIT_OPS, ops.attention_int8, ops.nag, ops.unpack_low_bits, ops.unpack_svdquant, ops.cpy


@pytest.mark.gpu
@pytest.mark.parametrize("op", STEP_OPS, ids=lambda op: op.name)
def test_a_steps_references_can_be_captured(op):
    """A captured step runs the references wherever the type or the card has no kernel."""
    small = [t for t in trials(op, CPU) if not (t.case.large or t.case.huge or t.case.raises)]
    if op is ops.cpy:  # A step only expands weights.
        small = [t for t in small if t.case.name == ("from nvfp4" if t.variant.other == "bf16" else "from")]
    stream = torch.cuda.Stream()
    for trial in {trial.variant: trial for trial in reversed(small)}.values():
        arguments = trial.arguments(GPU)
        with ops.policy(kernels=False):
            expected = op(*trial.arguments(GPU))
            with torch.cuda.stream(stream), capturing(graph := torch.cuda.CUDAGraph()):
                got = op(*arguments)
        graph.replay()
        torch.testing.assert_close(tensors_in(got), tensors_in(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_indexed_ops_can_be_captured():
    table, ids = quantize_tensor(torch.randn(9, 64, device=GPU), "q4_0"), torch.tensor([1, 2], device=GPU)
    ops.get_rows(table, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), ops.policy(demand=True):
        rows = ops.get_rows(table, ids)
    ids += 5
    graph.replay()
    assert torch.equal(rows, dequantize_tensor(table)[6:8])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", [*WRITTEN_BLOCKS, "nvfp4"])
def test_blocks_of_every_size_and_sign_are_encoded_as_by_the_reference(mode, dtype):
    make = OperandMaker(GPU, Variant(dtype))
    x = make.normal(6, 4096, 32)
    x[1], x[2], x[3], x[4] = x[1].abs(), -x[2].abs(), (2 * x[3]).round() / 2, 1 + x[4] / 64
    x = (x * torch.logspace(-44 if dtype != torch.float16 else -8, 3.5, 4096, device=GPU)[:, None]).to(dtype)
    with ops.policy(demand=True):
        ours = ops.quantize(x, mode)
    with ops.policy(kernels=False):
        reference = ops.quantize(x, mode)
    for own, theirs in zip(ours, reference, strict=True):
        assert torch.equal(own.flatten().view(torch.uint8), theirs.flatten().view(torch.uint8))
