"""Plans, streamed layers and decoding in strips."""

import functools
import gc
import itertools
import math
import random
import shutil
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from tiny import DEVICES, paint, placed, psnr, squeezed

from zimage import ZImagePipeline, devices, notices, ops
from zimage.checkpoint import reader
from zimage.checkpoint.checkpoint import random_checkpoint
from zimage.checkpoint.reader import Reader
from zimage.engine import autoencoder
from zimage.engine.prompts import MAX_PROMPTS_A_PASS
from zimage.errors import CheckpointError, NotEnoughMemoryError
from zimage.loading import planning
from zimage.loading.memory import Memory
from zimage.loading.streaming import Home
from zimage.model.precision import Precision
from zimage.model.qwen import Qwen
from zimage.model.strips import Strips
from zimage.model.vae import Decoder
from zimage.request.request import Request

GIB = 1 << 30
BF16 = Precision(torch.bfloat16)


def full_size(room, quant=None, side=1024, device="cuda", host=64):
    return planning.make_plan(random_checkpoint(), BF16, quant, side**2, torch.device(device), room * GIB, host * GIB)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ((23,), "everything is resident"),
        ((23, None, 2048), "for each new prompt"),
        ((79, None, 8192, "cuda", 128), "everything is resident"),
        ((15,), "for each new prompt"),
        ((7.2, "int8"), "for each new prompt"),
        ((7.2,), "of 34 blocks are streamed from main memory"),
        ((2.5,), "34 of 34 blocks are streamed from main memory"),
        ((3.3, None, 1024, "cuda", 8), "streamed from their file"),
        ((100, None, 1024, "cpu"), "for each new prompt"),
    ],
)
def test_plans_for_the_published_model(arguments, says):
    assert str(full_size(*arguments)).endswith(says)


def test_a_plan_fits_and_more_room_never_streams_more():
    rng, checkpoint = random.Random(0), random_checkpoint()
    for quant, side in [(None, 512), ("int8", 1024), ("q4_0", 2048)]:
        plans = [full_size(room, quant, side) for room in sorted(rng.uniform(3.6, 26) for _ in range(12))]
        assert all(plan.spare_bytes >= planning.sampling_bytes(checkpoint, side**2, BF16) for plan in plans)
        streamed = [len(plan.streamed_blocks) for plan in plans]
        assert streamed == sorted(streamed, reverse=True)


def test_too_little_for_any_plan():
    with pytest.raises(NotEnoughMemoryError, match=r"needs 1\.\d+ GiB, but cuda has 1\.00 GiB"):
        full_size(1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("blocks", "quant"), [(0, None), (1, None), (3, "int8"), (0, "q4_0")])
def test_streaming_gives_the_same_latents(folder, device, blocks, quant, capsys):
    pipe, roomy = (
        squeezed(folder, device, blocks, quant=quant),
        placed(ZImagePipeline.from_pretrained(folder, quant=quant), device),
    )
    for prompt in ("a cat", "a dog", "a dog"):
        settings = {"output_type": "latent", "guidance_scale": float(prompt == "a dog")}
        assert torch.equal(paint(pipe, prompt, **settings), paint(roomy, prompt, **settings))
    assert f"{6 - blocks} of 6 blocks are streamed" in capsys.readouterr().err
    assert pipe.plan.pinned == (device == "cuda")


@pytest.mark.parametrize("quant", [None, "int8", "q4_0"])
def test_a_layer_from_its_file_is_freed_at_once(folder, quant, monkeypatch):
    """By its references alone: the collector comes only after many layers, and a small card is full by then."""
    pipe, taken, take = squeezed(folder, "cpu", 0, quant=quant), [], Memory.take
    paint(pipe)
    monkeypatch.setattr(Memory, "take", lambda *args: taken.append(weakref.ref(tensor := take(*args))) or tensor)
    gc.disable()
    try:
        paint(pipe, prompt="a dog")
        assert len(taken) > 50
        assert not any(tensor() is not None for tensor in taken)
    finally:
        gc.enable()


@pytest.mark.parametrize("quant", [None, "int8", "q8_0"])
def test_a_dropped_pipeline_frees_its_weights_at_once(folder, quant, monkeypatch):
    taken, take = [], Memory.take
    pipe = ZImagePipeline.from_pretrained(folder, quant=quant)
    monkeypatch.setattr(Memory, "take", lambda *args: taken.append(weakref.ref(tensor := take(*args))) or tensor)
    gc.disable()
    try:
        paint(pipe.to("cpu"))
        del pipe
        assert len(taken) > 50
        assert not any(tensor() is not None and not tensor().is_meta for tensor in taken)
    finally:
        gc.enable()


@pytest.mark.parametrize("device", DEVICES)
def test_the_plan_follows_the_picture_and_moves_only_what_it_must(folder, reference, device):
    pipe, roomy = squeezed(folder, device, 3), ZImagePipeline.from_pretrained(folder).to(device)
    for each in (pipe, roomy):
        each.load_lora_weights(tiny.spelled(tiny.make_lora(reference)))
    large = {"width": 256, "height": 256, "num_inference_steps": 1, "output_type": "latent"}
    before, small_plan = paint(pipe), pipe.plan
    blocks = {block: block._layer for block in pipe.engine._model.runner.networks.transformer.weights.blocks}

    pipe.engine.prepare(Request(width=256, height=256))
    assert pipe.plan is small_plan, "checking a request changes nothing"
    assert torch.equal(paint(pipe, **large), paint(roomy, **large))
    moved = pipe.plan.streamed_blocks - small_plan.streamed_blocks
    assert moved
    assert np.array_equal(paint(pipe), before)
    assert pipe.plan == small_plan
    assert {block.name for block, layer in blocks.items() if block._layer is not layer} == moved

    for each in (pipe, roomy):
        each.unload_lora_weights()
    assert torch.equal(paint(pipe, output_type="latent"), paint(roomy, output_type="latent"))


def test_a_move_that_is_cut_short_is_mended(folder, monkeypatch):
    pipe = squeezed(folder, "cpu", 3)
    before = paint(pipe)
    paint(pipe, width=256, height=256, num_inference_steps=1, output_type="latent")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Reader, "_run", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        paint(pipe)
    assert np.array_equal(paint(pipe), before)


def test_a_streamed_file_that_changes_is_an_error(folder, tmp_path):
    pipe = squeezed(shutil.copytree(folder, tmp_path / "copy"), "cpu", 0)
    paint(pipe)
    for path in (tmp_path / "copy/transformer").glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(CheckpointError, match="has changed"):
        paint(pipe)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spare", [1, 3 << 20, 1 << 30])
def test_strips_leave_no_seam(folder, device, spare, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    vae = ZImagePipeline.from_pretrained(folder, dtype=torch.float32).to(device).engine._model.load().networks.vae
    latent = torch.randn(16, 9, 16, generator=torch.Generator().manual_seed(0)).to(device)
    latent += torch.linspace(-3, 3, 9, device=device)[:, None]  # A strip's own statistics would be far off.
    torch.testing.assert_close(vae(latent, spare).cpu(), vae(latent).cpu(), atol=2e-4, rtol=0)


@pytest.mark.gpu
def test_strips_in_bf16_are_as_exact_as_the_whole(folder):
    vae, exact = (
        ZImagePipeline.from_pretrained(folder, dtype=t).to(d).engine._model.load().networks.vae
        for t, d in [(torch.bfloat16, "cuda"), (torch.float32, "cpu")]
    )
    latent = torch.randn(16, 72, 128, generator=torch.Generator().manual_seed(0))
    whole, strips = ((vae(latent.cuda(), spare).cpu() - exact(latent)).norm(dim=(1, 2)) for spare in (None, 64 << 20))
    assert strips.mean() < 1.1 * whole.mean()
    assert strips.max() < 1.2 * whole.max()


def run_out(*_):
    return torch.empty(1 << 60, dtype=torch.uint8)


def test_decoding_that_runs_out_goes_on_in_strips(pipe, monkeypatch):
    before, decode = paint(pipe), Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda vae, x, spare=None: decode(vae, x, spare) if spare else run_out())
    assert psnr(paint(pipe), before) > 90


def test_a_finished_latent_is_never_lost(pipe, monkeypatch):
    before = paint(pipe)
    with monkeypatch.context() as patch, pytest.raises(NotEnoughMemoryError, match=r"pipe\.decode") as failure:
        patch.setattr(ops, "conv", run_out)
        paint(pipe)
    assert np.array_equal(pipe.decode(failure.value.latents, "np"), before)


@pytest.mark.gpu
def test_a_card_with_no_memory_left_decodes_on_the_cpu(folder, monkeypatch):
    pipe = ZImagePipeline.from_pretrained(folder).to("cuda")
    before, conv = paint(pipe), ops.conv
    monkeypatch.setattr(ops, "conv", lambda x, *rest: conv(x, *rest) if x.is_cpu else run_out())
    assert psnr(paint(pipe), before) > 35


def test_generate_says_what_it_chose(zimage):
    generate = ["generate", "--model", "demo", "-p", "a red circle", "--device", "cpu", "--steps", 1]
    assert "everything is resident" in zimage(*generate).err
    assert "blocks are streamed" in zimage(*generate, "--max-vram", 0.023).err
    assert "needs" in zimage(*generate, "--max-vram", 0.001).err


@pytest.mark.gpu
@pytest.mark.large
def test_the_full_size_model_under_real_caps():
    gc.collect()
    left_by_other_tests = torch.cuda.memory_allocated()  # cuBLAS keeps a workspace for each stream and thread.

    def draw(cap, quant=None):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = cap * GIB + left_by_other_tests
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / torch.cuda.mem_get_info()[1]))
        pipe = tiny.full_size(quant=quant)
        latents = paint(pipe, width=1024, height=1024, output_type="latent")
        assert pipe.decode(latents)[0].size == (1024, 1024)
        return latents.cpu(), pipe.plan

    try:
        uncapped, _ = draw(1000)
        for cap in (16, 8, 4):
            assert torch.equal(draw(cap)[0], uncapped)
        assert not draw(8, "int8")[1].streamed_blocks
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_list_of_prompts_shares_one_pass_of_a_streamed_text_encoder(folder, device, monkeypatch):
    pipe, roomy = squeezed(folder, device, 3), ZImagePipeline.from_pretrained(folder).to(device)
    passes, each = [], Qwen.encode_all
    prompts = [f"cat {'7' * 3 * count}" for count in range(MAX_PROMPTS_A_PASS + 2)]
    settings = {"prompt": prompts, "num_inference_steps": 1, "output_type": "latent"}
    expected = paint(roomy, **settings)
    monkeypatch.setattr(Qwen, "encode_all", lambda encoder, inputs: passes.append(len(inputs)) or each(encoder, inputs))
    assert torch.equal(paint(pipe, **settings), expected)
    assert passes == [MAX_PROMPTS_A_PASS, 2]
    homes = {layer.home for layer in pipe.engine._model.runner.networks.text_layers}
    assert homes == {Home.HOST if device == "cuda" else Home.FILE}


def test_a_later_prompt_that_is_too_long_does_not_spoil_an_earlier_picture(folder):
    engine = squeezed(folder, "cpu", 3).engine
    request = engine.prepare(Request(prompt="a cat", width=32, height=32, steps=1))
    assert next(engine.generate_many([request, Request(prompt="7" * 5000), Request(prompt="a dog")])).to_pil().size == (
        32,
        32,
    )
    assert len(engine._model.runner.prompts.encoded) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("can_pin", [True, False])
def test_blocks_leave_for_the_vae_and_come_back(folder, monkeypatch, can_pin):
    roomy = ZImagePipeline.from_pretrained(folder).to("cuda")
    expected = [paint(roomy, hires=2) for _ in range(2)][-1]
    pipe = ZImagePipeline.from_pretrained(folder).to("cuda")
    paint(pipe, hires=2)
    networks, strips, of = pipe.engine._model.runner.networks, [], Strips.of
    monkeypatch.setattr(Strips, "of", lambda *arguments: strips.append(1) or of(*arguments))
    monkeypatch.setattr(autoencoder, "decoding_bytes", lambda *_: networks.plan.spare_bytes + 1)
    monkeypatch.setattr(devices, "available_host_bytes", lambda: math.inf if can_pin else 0)
    homes = []

    def note_homes(*_):
        homes.extend(block.home for block in networks.transformer.weights.blocks)
        return {}

    for _ in range(2):
        picture = paint(pipe, hires=2, callback_on_step_end=note_homes)
        assert bool(strips) != can_pin
        assert np.array_equal(picture, expected) if can_pin else psnr(picture, expected) > 30
    assert set(homes) == {Home.DEVICE}


@pytest.mark.gpu
@pytest.mark.parametrize("is_one_command", [False, True])
def test_a_streamed_text_encoder_is_pinned_at_once_unless_there_is_one_command(folder, is_one_command):
    pipe = squeezed(folder, "cuda", 3)
    pipe.engine.unload()
    if is_one_command:
        pipe.engine.expect_one_command()
    paint(pipe)
    homes = {layer.home for layer in pipe.engine._model.runner.networks.text_layers}
    assert homes == {Home.FILE if is_one_command else Home.HOST}


@pytest.mark.gpu
@pytest.mark.parametrize("allowed", [0, 2])
def test_what_cannot_be_pinned_is_read_from_the_file(folder, allowed, monkeypatch, capsys):
    runtime, count, caller = torch.cuda.cudart(), itertools.count(), threading.current_thread()
    # The readers must make new buffers, which are refused too.
    monkeypatch.setattr(reader, "_channel", functools.cache(reader._channel.__wrapped__))

    def register(address, size, flags):
        # Past the allowance it is a real failure, which leaves CUDA's error behind.
        is_layer = threading.current_thread() is caller
        return runtime.cudaHostRegister(address if is_layer and next(count) < allowed else 0, size, flags)

    limited = SimpleNamespace(**vars(runtime) | {"cudaHostRegister": register})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: limited)
    monkeypatch.setattr(notices, "_told", set())
    pipe, roomy = squeezed(folder, "cuda", 1), ZImagePipeline.from_pretrained(folder).to("cuda")
    for prompt in ("a cat", "a dog", "a cow"):
        assert torch.equal(paint(pipe, prompt, output_type="latent"), paint(roomy, prompt, output_type="latent"))
    assert (
        sum(block.home == Home.HOST for block in pipe.engine._model.runner.networks.transformer.weights.blocks)
        == allowed
    )
    assert capsys.readouterr().err.count("could be pinned") == 1
