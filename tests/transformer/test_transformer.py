"""The transformer as a torch module of its own, beside diffusers'."""

import threading
import time

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import DEVICES, psnr

from zimage import Transformer, devices
from zimage.checkpoint import reader
from zimage.devices import GIB
from zimage.errors import CheckpointError, InputError
from zimage.loading.builder import Builder
from zimage.transformer import other_programs


def inputs(seed=0):
    """Two pictures of different sizes, with prompts of different lengths."""
    generator = torch.Generator().manual_seed(seed)
    latents = [torch.randn(16, *size, generator=generator) for size in ((6, 10), (12, 8))]
    return latents, torch.tensor([0.1, 0.7]), [torch.randn(length, 64, generator=generator) for length in (5, 40)]


def flat(directions):
    return torch.cat([each.flatten().float().cpu() for each in directions])


@torch.no_grad()
def theirs(reference, seed=0):
    latents, times, texts = inputs(seed)
    return flat(reference.transformer([each[:, None] for each in latents], times, texts)[0])


@pytest.mark.parametrize("device", DEVICES)
def test_from_a_file_a_folder_or_live_tensors(reference, files, folder, device):
    options = {"device": device, "dtype": torch.float32}
    modules = [Transformer.from_file(path, **options) for path in (files["diffusion_model"], folder)]
    modules.append(Transformer.from_tensors(reference.transformer.state_dict(), **options))
    for module in modules:
        assert isinstance(module, torch.nn.Module)
        assert psnr(flat(module(*inputs())), theirs(reference)) > 90


@pytest.mark.parametrize("device", DEVICES)
def test_a_buffer_that_is_filled_again_gives_the_new_values_result(reference, device):
    module = Transformer.from_tensors(reference.transformer.state_dict(), device=device, dtype=torch.float32)
    latents, times, texts = inputs()
    for seed in (0, 0, 0, 1):  # By the third call a GPU replays a graph.
        for buffer, values in zip([*latents, *texts], [*inputs(seed)[0], *inputs(seed)[2]], strict=True):
            buffer.data.copy_(values)
        assert psnr(flat(module(latents, times, texts)), theirs(reference, seed)) > 90


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quant", ["int8", "fp8", "nvfp4"])
def test_a_quantised_file_is_the_same_from_memory(zimage, folder, device, quant):
    name = "converted.safetensors"
    zimage("convert", "--model", folder, "--quant", quant, "--device", "cpu", "-o", name)
    from_file = Transformer.from_file(name, device=device)
    from_memory = Transformer.from_tensors(load_file(name), device=device)
    assert torch.equal(flat(from_memory(*inputs())), flat(from_file(*inputs())))


@pytest.mark.parametrize("device", DEVICES)
def test_streaming_and_loras_together(reference, tmp_path, device):
    lora = tiny.save(tmp_path / "film.safetensors", tiny.spelled(tiny.make_lora(reference)))
    roomy = Transformer.from_tensors(reference.transformer.state_dict(), device=device)
    small = Transformer.from_tensors(
        reference.transformer.state_dict(), device=device, max_vram=roomy.footprint.total / GIB
    )
    plain = flat(roomy(*inputs()))
    for strengths in ({}, {lora: 0.7}, {}):
        for each in (roomy, small):
            each.set_loras(strengths)
        assert torch.equal(flat(small(*inputs())), flat(roomy(*inputs())))
        assert torch.equal(flat(roomy(*inputs())), plain) == (not strengths)
    assert small.plan.streamed
    assert small.resident_bytes < roomy.resident_bytes


@pytest.mark.parametrize("device", DEVICES)
def test_a_host_can_take_memory_back_and_return_it(reference, device):
    module = Transformer.from_tensors(reference.transformer.state_dict(), device=device)
    expected, whole = flat(module(*inputs())), module.resident_bytes
    module.release(1)
    assert 0 < whole - module.resident_bytes <= module.footprint.largest_layer
    assert torch.equal(flat(module(*inputs())), expected)
    module.fit(whole, GIB)
    assert (module.resident_bytes, module.plan.streamed) == (whole, frozenset())
    assert torch.equal(flat(module(*inputs())), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_its_own_plan_follows_a_shared_card(reference, device, monkeypatch):
    module = Transformer.from_tensors(reference.transformer.state_dict(), device=device)
    expected = flat(module(*inputs()))
    monkeypatch.setattr(other_programs, "SECONDS_BETWEEN_CHECKS", 0)
    for free, streams in [(0, True), (100 * GIB, False)]:
        monkeypatch.setattr(other_programs.OtherPrograms, "_left_now", lambda _, free=free: free + 1000 * GIB)
        monkeypatch.setattr(devices, "capacity", lambda _, free=free: free + 1000)
        assert torch.equal(flat(module(*inputs())), expected)
        assert bool(module.plan.streamed) == streams
    module.fit(module.footprint.total / 2, 0)  # From here on the caller decides.
    monkeypatch.setattr(other_programs.OtherPrograms, "_left_now", lambda _: 0)
    module(*inputs())
    assert module.plan.streamed


@pytest.mark.parametrize("device", DEVICES)
def test_a_slow_conversion_still_gets_its_own_rows(reference, monkeypatch, device):
    """Each reading thread has one buffer, which it must not fill again before the rows in it have been converted."""

    def directions():
        module = Transformer.from_tensors(reference.transformer.state_dict(), device=device, quant="int8")
        return flat(module(*inputs()))

    def slowly(*arguments):
        threads.add(threading.current_thread())
        time.sleep(0.002)
        write(*arguments)
        if device == "cuda":  # This holds up the next run's copy from its buffer.
            torch.cuda._sleep(5_000_000)

    expected, threads, write = directions(), set(), Builder._write_eight_bits
    monkeypatch.setattr(reader, "CONVERTED_VALUES", 1)
    monkeypatch.setattr(Builder, "_write_eight_bits", slowly)
    assert torch.equal(directions(), expected)
    assert len(threads) == 1


def test_to_another_type_and_back_loses_nothing(reference):
    module = Transformer.from_tensors(reference.transformer.state_dict(), device="cpu", dtype=torch.float32)
    exact = flat(module(*inputs()))
    assert 30 < psnr(flat(module.to(torch.bfloat16)(*inputs())), exact) < 70
    assert torch.equal(flat(module.float()(*inputs())), exact)


def test_an_overflow_of_fp16_is_drawn_again(fused_fp16):
    reference = tiny.make_reference()
    for name, weight in reference.transformer.state_dict().items():
        if name.endswith(("w1.weight", "w3.weight")):
            weight *= 2**12
    module = Transformer.from_tensors(reference.transformer.state_dict(), device="cpu", dtype=torch.float16)
    assert module.precision.fused_fp16
    assert psnr(flat(module(*inputs())), theirs(reference)) > 40
    assert not module.precision.fused_fp16


def test_what_it_cannot_take_is_named(reference):
    state = reference.transformer.state_dict()
    module, (latents, times, texts) = Transformer.from_tensors(state, device="cpu"), inputs()
    for arguments, message in [
        ((latents, times[:1], texts), "give one of each"),
        (([each[:, 1:] for each in latents], times, texts), "both even"),
        ((latents, times, [each[:, 1:] for each in texts]), r"must be \[1 to 1504, 64\]"),
        ((latents, times.clone().requires_grad_(), texts), "no gradients"),
    ]:
        with pytest.raises(InputError, match=message):
            module(*arguments)
    with pytest.raises(CheckpointError, match="x_pad_token has no values"):
        Transformer.from_tensors(state | {"x_pad_token": torch.empty(1, 384, device="meta")})
