"""`zimage.accelerate`: each script gives the stock pipeline's picture, on our transformer or with one line."""

import copy
import operator

import diffusers
import numpy as np
import peft
import pytest
import tiny
import torch
from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock, ZSingleStreamAttnProcessor
from tiny import DEVICES, box_mask, paint, photo, psnr

from zimage import ZImagePipeline, accelerate, notices
from zimage.errors import InputError
from zimage.model.dit import DiT

NARROW = {"dim": 96, "axes_dims": [8, 12, 12], "n_layers": 6}


@pytest.fixture(scope="module")
def narrow():
    return tiny.make_reference(transformer=NARROW)


@pytest.fixture
def counts(monkeypatch):
    """The forwards of our transformer, and of the stock one's last layer."""
    counts, ours, stock = {"ours": 0, "stock": 0}, DiT.__call__, ZImageTransformerBlock.forward

    def count_ours(*arguments):
        counts["ours"] += 1
        return ours(*arguments)

    def count_stock(block, *arguments, **keywords):
        counts["stock"] += block.layer_id == 5
        return stock(block, *arguments, **keywords)

    monkeypatch.setattr(DiT, "__call__", count_ours)
    monkeypatch.setattr(ZImageTransformerBlock, "forward", count_stock)
    monkeypatch.setattr(notices, "_told", set())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return counts


def lora(pipe, seed):
    return tiny.spelled(tiny.make_lora(pipe, seed), "transformer.{}.lora_{}.weight")


def plain(pipe, speed_up, _):
    yield paint(speed_up(pipe))
    yield paint(pipe, ["a cat", "7" * 60], guidance_scale=3, negative_prompt=["", "blurry"], num_images_per_prompt=2)
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_beta_sigmas=True)
    yield paint(pipe, callback_on_step_end=lambda pipe, step, time, tensors: {"latents": 0.9 * tensors["latents"]})


def edits(pipe, speed_up, _):
    speed_up(pipe.transformer)
    yield paint(diffusers.ZImageImg2ImgPipeline(**pipe.components), image=photo(80, 48))
    inpaint = diffusers.ZImageInpaintPipeline(**pipe.components)
    yield paint(inpaint, image=photo(80, 48), mask_image=box_mask((80, 48), (0, 0, 40, 32)))


def loras_loaded_afterwards(pipe, speed_up, _):
    first, second = lora(pipe, 1), lora(pipe, 2)
    yield paint(speed_up(pipe))
    pipe.load_lora_weights(first, "first")
    yield paint(pipe)
    pipe.load_lora_weights(second, "second")
    pipe.set_adapters(["first", "second"], [0.5, -0.7])
    yield paint(pipe)
    yield paint(pipe, joint_attention_kwargs={"scale": 0.3})
    pipe.disable_lora()
    yield paint(pipe)
    pipe.enable_lora()
    pipe.fuse_lora(lora_scale=0.8)
    yield paint(pipe)
    pipe.unfuse_lora()
    pipe.delete_adapters("first")
    yield paint(pipe)
    pipe.unload_lora_weights()
    yield paint(pipe)


def a_lora_fused_without_a_trace(pipe, speed_up, _):
    first, second = lora(pipe, 1), lora(pipe, 2)
    pipe.load_lora_weights(first)
    yield paint(speed_up(pipe))
    pipe.unload_lora_weights()
    yield paint(pipe)
    pipe.load_lora_weights(second)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    yield paint(pipe)


def a_lora_changed_between_steps(pipe, speed_up, _):
    pipe.load_lora_weights(lora(pipe, 1), "first")
    yield paint(speed_up(pipe), callback_on_step_end=lambda pipe, step, *_: pipe.set_adapters("first", step - 1) or {})


def a_dora_on_any_layer(pipe, speed_up, _):
    torch.manual_seed(0)
    targets = ["to_k", "w3", "layers.2.adaLN_modulation.0", "cap_embedder.1"]
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, use_dora=True, init_lora_weights=False)
    pipe.transformer.add_adapter(config)
    yield paint(speed_up(pipe))


def weights_changed_in_place(pipe, speed_up, _):
    yield paint(speed_up(pipe))
    with torch.no_grad():
        pipe.transformer.layers[3].feed_forward.w2.weight[7, 5] = 100
    yield paint(pipe)


def a_config_changed_without_its_layers(pipe, speed_up, _):
    speed_up(pipe).transformer.register_to_config(norm_eps=10.0, rope_theta=2.0)
    yield paint(pipe)


def a_control_net_with_a_lora(pipe, speed_up, tmp_path):
    torch.manual_seed(0)
    net, _ = tiny.control_net("2.1", tmp_path / "union", dim=96)
    pipe = speed_up(diffusers.ZImageControlNetPipeline(**pipe.components, controlnet=net.to(pipe.device)))
    yield paint(pipe, control_image=photo(80, 48))
    pipe.load_lora_weights(lora(pipe, 1))
    yield paint(pipe, control_image=photo(80, 48), guidance_scale=2, negative_prompt="7" * 60)


def saved_and_copied(pipe, speed_up, tmp_path):
    yield paint(speed_up(pipe))
    yield paint(copy.deepcopy(pipe))
    pipe.transformer.save_pretrained(tmp_path / "saved")
    pipe.transformer = type(pipe.transformer).from_pretrained(tmp_path / "saved").to(pipe.device)
    yield paint(speed_up(pipe))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "script",
    [
        plain,
        edits,
        loras_loaded_afterwards,
        a_lora_fused_without_a_trace,
        a_lora_changed_between_steps,
        a_dora_on_any_layer,
        weights_changed_in_place,
        a_config_changed_without_its_layers,
        a_control_net_with_a_lora,
        saved_and_copied,
    ],
)
def test_a_script_gives_the_stock_pictures_on_our_transformer(narrow, script, device, counts, tmp_path):
    expected = list(script(copy.deepcopy(narrow).to(device), lambda pipe: pipe, tmp_path))
    counts["stock"] = 0
    for ours, theirs in zip(script(copy.deepcopy(narrow).to(device), accelerate, tmp_path), expected, strict=True):
        assert psnr(ours, theirs) > 80
    assert counts["ours"] > counts["stock"] == 0
    assert all(
        psnr(each, expected[0]) < 60 for each in expected[1:2] if script is not saved_and_copied and len(each) == 1
    )


class Doubling(ZSingleStreamAttnProcessor):
    def __call__(self, attention, x, **keywords):
        return super().__call__(attention, 2 * x, **keywords)


def with_a_hook(transformer):
    return transformer.layers[1].register_forward_hook(lambda module, inputs, output: output / 2).remove


def with_a_processor(transformer):
    transformer.layers[1].attention.set_processor(Doubling())
    return lambda: transformer.layers[1].attention.set_processor(ZSingleStreamAttnProcessor())


def with_another_module(transformer):
    feed_forward = transformer.layers[1].feed_forward
    feed_forward.w2 = torch.nn.Sequential(old := feed_forward.w2, torch.nn.Tanh())
    return lambda: setattr(feed_forward, "w2", old)


def with_another_stock_module(transformer):
    layers = transformer.t_embedder.mlp
    old, layers[1] = layers[1], torch.nn.Dropout(0)
    return lambda: setattr(layers, "1", old)


def with_one_more_stock_module(transformer):
    layers = transformer.cap_embedder.append(torch.nn.SiLU())
    return lambda: layers.pop(-1)


def with_setting(path, name, value):
    def change(transformer):
        layer = operator.attrgetter(path)(transformer) if path else transformer
        old = getattr(layer, name)
        setattr(layer, name, value)
        return lambda: setattr(layer, name, old)

    return change


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (with_a_hook, "the hook on layers.1"),
        (with_a_processor, "processor Doubling"),
        (with_another_module, "the Sequential at layers.1.feed_forward.w2"),
        (with_another_stock_module, "the Dropout at t_embedder.mlp.1"),
        (with_one_more_stock_module, "the SiLU at cap_embedder.2"),
        (with_setting("layers.1.ffn_norm1", "eps", 10.0), "the changed eps of layers.1.ffn_norm1"),
        (with_setting("", "t_scale", 500.0), "the changed t_scale of the transformer"),
        (with_setting("rope_embedder", "theta", 100.0), "the changed theta of rope_embedder"),
    ],
)
def test_what_we_cannot_honour_runs_the_stock_code_with_one_line(narrow, change, named, device, counts, capsys):
    pipe, stock = accelerate(copy.deepcopy(narrow).to(device)), copy.deepcopy(narrow).to(device)
    before = paint(pipe)
    undo, _ = change(pipe.transformer), change(stock.transformer)
    assert np.array_equal(paint(pipe), paint(stock))
    assert capsys.readouterr().err.count(named) == 1
    undo()
    counts["stock"] = 0
    assert np.array_equal(paint(pipe), before)
    assert counts["stock"] == 0


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_the_stock_ones(narrow, device, counts, capsys):
    gradients = []
    for transformer in (accelerate(copy.deepcopy(narrow.transformer).to(device)), copy.deepcopy(narrow.transformer)):
        x, text = torch.ones(16, 1, 4, 4, device=device), torch.ones(3, 64, device=device)
        transformer.to(device)([x], torch.tensor([0.5], device=device), [text]).sample[0].sum().backward()
        gradients.append(transformer.layers[0].attention.to_v.weight.grad)
    torch.testing.assert_close(*gradients)
    assert "needs gradients" in capsys.readouterr().err


def test_layerwise_casting_keeps_its_own_picture(narrow, counts, capsys):
    pipes = [accelerate(copy.deepcopy(narrow)), copy.deepcopy(narrow)]
    for pipe in pipes:
        pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert np.array_equal(*map(paint, pipes))
    assert "diffusers' own code runs" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_quant_and_a_change_of_type(reference, device):
    pipe = copy.deepcopy(reference).to(device)
    exact = paint(pipe)
    assert 35 < psnr(paint(accelerate(pipe, quant="int8", attention="int8")), exact) < 70
    assert psnr(paint(accelerate(pipe)), exact) > 65
    assert 35 < psnr(paint(pipe.to(torch.bfloat16)), exact) < 65
    assert {each.dtype for each in pipe.transformer.parameters()} == {torch.bfloat16}


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["accelerate first", "move first", "offload first", "offload last"])
def test_the_card_holds_one_copy_of_the_weights(reference, order, counts):
    pipe = copy.deepcopy(reference).to(torch.bfloat16)
    expected = paint(copy.deepcopy(pipe).to("cuda"))
    steps = {"accelerate": lambda: accelerate(pipe), "move": lambda: pipe.to("cuda")}
    steps["offload"] = pipe.enable_model_cpu_offload
    names = {"accelerate first": ["accelerate", "move"], "move first": ["move", "accelerate"]}
    names |= {"offload first": ["offload", "accelerate"], "offload last": ["accelerate", "offload"]}
    for name in names[order]:
        steps[name]()

    def check(pipe, *_):
        on_card = [name for name, each in pipe.transformer.named_parameters() if each.is_cuda]
        assert (on_card, pipe.transformer.device.type) == (["x_pad_token", "cap_pad_token"], "cuda")
        return {}

    for _ in range(2):
        assert psnr(paint(pipe, callback_on_step_end=check), expected) > 35
    assert counts["ours"]
    assert (pipe.transformer._zimage.transformer is None) == ("offload" in order)


def test_what_is_no_diffusers_z_image_is_refused(narrow):
    for other in (ZImagePipeline.from_pretrained("demo"), narrow.vae):
        with pytest.raises(InputError, match="diffusers' Z-Image pipelines"):
            accelerate(other)
    with pytest.raises(InputError, match=r"^quant 'int4' is not known"):
        accelerate(narrow, quant="int4")
