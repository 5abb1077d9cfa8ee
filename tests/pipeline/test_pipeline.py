"""The Python interface."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from tiny import paint

from zimage import ZImagePipeline, devices, ops
from zimage.checkpoint.reader import Reader
from zimage.engine import prompts
from zimage.engine.pixels import is_finite
from zimage.errors import InputError, NotEnoughMemoryError
from zimage.model.positions import patchify, unpatchify
from zimage.model.qwen import Qwen
from zimage.request.request import Request


def test_the_model_cards_snippet(folder, tmp_path):
    pipe = ZImagePipeline.from_pretrained(folder, torch_dtype=torch.bfloat16, low_cpu_mem_usage=False)
    pipe.to("cpu")
    generator = torch.Generator("cpu").manual_seed(42)
    image = pipe(prompt="a cat", height=32, width=48, num_inference_steps=9, guidance_scale=0.0, generator=generator)
    assert (image.images[0].size, image.images[0].mode, pipe.dtype) == ((48, 32), "RGB", torch.bfloat16)


def test_defaults_are_turbos(pipe):
    resolved = pipe.engine.prepare(Request(prompt="a cat"))
    assert (resolved.output_size, resolved.steps, resolved.guidance, resolved.shift) == ((1024, 1024), 8, 0, 3)
    alone = pipe("a lovely cat", 48, 80, generator=torch.Generator().manual_seed(0), output_type="np").images
    assert np.array_equal(alone, paint(pipe, num_inference_steps=8, guidance_scale=0.0))


def test_a_picture_in_a_batch_equals_its_solo_run(pipe):
    prompts = ["cat", "7" * 200]
    batch = paint(pipe, prompts, generator=[torch.Generator().manual_seed(seed) for seed in (3, 4)])
    assert np.array_equal(batch, np.concatenate([paint(pipe, prompts[0], 3), paint(pipe, prompts[1], 4)]))


def test_changing_the_type_back_loses_nothing(folder, pipe):
    other = ZImagePipeline.from_pretrained(folder, dtype=torch.bfloat16).to("cpu")
    assert not np.array_equal(paint(other), paint(pipe))
    assert np.array_equal(paint(other.to(torch.float32)), paint(pipe))


def test_the_callers_torch_modes_change_nothing(folder, pipe):
    with torch.inference_mode(), torch.autocast("cpu"):
        other = ZImagePipeline.from_pretrained(folder, dtype=torch.float32).to("cpu")
        inside = paint(other)
    assert np.array_equal(inside, paint(pipe))
    assert np.array_equal(paint(other), inside)


def test_recent_prompts_are_remembered_and_old_ones_forgotten(pipe):
    loaded = pipe.engine._model.load()
    first = loaded.prompts.caption("a cat")
    for token in range(2 * prompts.RECENT_PROMPTS):
        loaded.prompts.caption(str(token))
        assert loaded.prompts.caption("a cat") is first
    assert len(loaded.prompts.captions) == prompts.RECENT_PROMPTS


def test_the_text_encoder_is_queued_once_and_before_the_noise_is_drawn(pipe, monkeypatch):
    calls, each, randn = [], Qwen.encode_all, torch.randn
    pipe.engine._model.load().prompts.forget()
    monkeypatch.setattr(Qwen, "encode_all", lambda *arguments: calls.append("text") or each(*arguments))
    monkeypatch.setattr(torch, "randn", lambda *shape, **options: calls.append("noise") or randn(*shape, **options))
    for prompt in ("a cat", "a dog"):
        request = Request(prompt=prompt, negative_prompt="blurred", guidance=2, width=32, height=32, steps=1)
        next(pipe.engine.generate_many([request, Request(prompt="a fox")]))
    assert calls == ["text", "text", "noise", "text", "noise"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_value_that_is_not_finite_is_found_and_large_ones_pass(dtype):
    x = torch.full((300, 301), 60_000, dtype=dtype)
    assert is_finite(x)
    for values in ([torch.nan], [torch.inf], [-torch.inf], [torch.inf, -torch.inf]):
        damaged = x.clone()
        damaged[-1, -len(values) :] = torch.tensor(values)
        assert not is_finite(damaged)


def test_the_longest_prompt_is_used_whole(pipe):
    filler = "7" * (1504 - len(pipe.engine._model.checkpoint.tokenize("")) - 1)
    assert not np.array_equal(paint(pipe, filler + "1"), paint(pipe, filler + "2"))
    with pytest.raises(InputError, match=r"1505 tokens.*1504"):
        paint(pipe, filler + "12")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": None}, "no prompt"),
        ({"prompt": 5}, "must be a string"),
        ({"prompt": "\udc80"}, "UTF-8"),
        ({"prompt": "x" * 10**6}, "1,000,000 characters"),
        ({"height": 0}, "height 0"),
        ({"width": 64.0}, "not an integer"),
        ({"guidance_scale": float("nan")}, "guidance_scale nan"),
        ({"strength": 0.5}, "only with image"),
        ({"negative_prompt": ["a", "b"], "guidance_scale": 1}, "2 negative prompts for 1"),
        ({"generator": [torch.Generator()] * 2}, "2 generators for 1"),
        ({"latents": torch.zeros(1, 16, 4, 4)}, r"need \[1, 16, 6, 10\]"),
        ({"prompt_embeds": [torch.zeros(5, 63)]}, r"\[tokens, 64\]"),
        ({"output_type": "jpeg"}, "'jpeg' is not known"),
        ({"strength": 0.5}, "^strength is used only with image;"),
        ({"num_inference_steps": 0}, "^num_inference_steps 0"),
        ({"num_images_per_prompt": 0}, "num_images_per_prompt 0"),
    ],
)
def test_bad_arguments_are_refused_before_loading(folder, monkeypatch, arguments, message):
    monkeypatch.setattr(Reader, "read", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(InputError, match=message):
        paint(ZImagePipeline.from_pretrained(folder), **arguments)


def test_running_out_of_memory_leaves_the_pipeline_usable(pipe, monkeypatch):
    before = paint(pipe)
    with monkeypatch.context() as patch, pytest.raises(NotEnoughMemoryError, match="smaller size"):
        patch.setattr(ops, "conv", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        paint(pipe)
    assert np.array_equal(paint(pipe), before)


def test_a_cpu_takes_float32_only_where_it_fits(monkeypatch):
    monkeypatch.setattr(devices, "capacity", lambda _: 32 << 30)
    assert devices.default_dtype(torch.device("cpu"), lambda: 1 << 30) == torch.float32
    assert devices.default_dtype(torch.device("cpu"), lambda: 38 << 30) == torch.bfloat16


def test_patches_round_trip():
    rng = random.Random(0)
    for _ in range(20):
        channels, rows, columns = (rng.randint(1, 9) for _ in range(3))
        latent = torch.arange(channels * rows * columns * 4).view(channels, 2 * rows, 2 * columns)
        assert torch.equal(unpatchify(patchify(latent), rows, columns), latent)


def test_live_parts_take_the_place_of_their_files(harsh, folder):
    parts = {name: getattr(harsh.reference, name) for name in ("transformer", "text_encoder", "vae")}
    live = ZImagePipeline.from_pretrained(folder, dtype=torch.float32, **parts).to("cpu")
    assert np.array_equal(paint(live), paint(ZImagePipeline.from_pretrained(harsh.folder).to("cpu")))
    live.transformer, live.text_encoder = folder / "transformer", folder / "text_encoder"
    assert np.array_equal(paint(live), paint(ZImagePipeline.from_pretrained(folder).to("cpu")))


def test_what_only_diffusers_can_run_points_to_accelerate(reference, folder):
    with reference.vae.register_forward_hook(print):
        for build in (
            lambda: ZImagePipeline.from_pipe(reference),
            lambda: ZImagePipeline(**reference.components),
            lambda: ZImagePipeline.from_pretrained(folder, vae=reference.vae),
        ):
            with pytest.raises(InputError, match=r"zimage\.accelerate"):
                build()


def with_own_processor(transformer):
    attention = transformer.layers[0].attention
    attention.processor = type("Own", (type(attention.processor),), {})()


def with_own_forward(transformer):
    transformer.__class__ = type("Own", (type(transformer),), {"forward": lambda *_: None})


def with_own_layer(transformer):
    with_own_forward(transformer.layers[0].feed_forward)


def with_hook_on_every_module(_):
    return torch.nn.modules.module.register_module_forward_hook(print)


def with_another_stock_layer(transformer):
    transformer.t_embedder.mlp[1] = torch.nn.GELU()


def with_another_stock_processor(vae):
    vae.set_default_attn_processor()


def with_circular_padding(vae):
    vae.decoder.conv_in.padding_mode = "circular"


def with_own_decode(vae):
    vae.decode = print


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("transformer", with_own_processor),
        ("transformer", with_own_forward),
        ("transformer", with_own_layer),
        ("transformer", with_hook_on_every_module),
        ("transformer", with_another_stock_layer),
        ("vae", with_another_stock_processor),
        ("vae", with_circular_padding),
        ("vae", with_own_decode),
    ],
)
def test_a_live_part_that_was_changed_is_refused(reference, folder, name, change):
    part = copy.deepcopy(getattr(reference, name))
    ZImagePipeline.from_pretrained(folder, **{name: part})
    with change(part) or contextlib.nullcontext(), pytest.raises(InputError, match=r"zimage\.accelerate"):
        ZImagePipeline.from_pretrained(folder, **{name: part})
