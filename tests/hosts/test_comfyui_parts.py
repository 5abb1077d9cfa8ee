"""The node's logic, with stand-ins for ComfyUI's objects. test_in_comfyui.py runs it in the real one."""

import contextlib
import copy
import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from tiny import DEVICES, psnr

from zimage import devices
from zimage.errors import InputError
from zimage.hosts.comfyui import installing, patches
from zimage.hosts.comfyui.diffusion_model import DiffusionModel, transformer_of
from zimage.hosts.comfyui.other_models import keeping_pinned_weights
from zimage.hosts.guest import Unsupported
from zimage.hosts.loras import HostLoras


@pytest.fixture
def model(tensors, request):
    stock = SimpleNamespace(
        axes_dims=[32, 48, 48],
        rope_embedder=SimpleNamespace(theta=256.0),
        time_scale=1000.0,
        layers=[SimpleNamespace(ffn_norm1=SimpleNamespace(eps=1e-5))],
        state_dict=lambda: tensors["diffusion_model"],
    )
    return DiffusionModel(transformer_of(stock, device=getattr(request, "param", "cpu"), dtype=torch.float32))


def inputs(height=6, width=10):
    generator = torch.Generator().manual_seed(0)
    x, text = torch.randn(2, 16, height, width, generator=generator), torch.randn(2, 9, 64, generator=generator)
    return x, torch.tensor([0.9, 0.2]), text


@torch.no_grad()
def by_diffusers(reference, x, sigmas, text, **more):
    """ComfyUI's time and direction are both the reverse of diffusers'."""
    return -torch.stack(reference.transformer(list(x[:, :, None]), 1 - sigmas, list(text), **more).sample)[:, :, 0]


def call(model, x, sigmas, text, **more):
    device = model.transformer.device
    with torch.inference_mode():
        return model(x.to(device), sigmas.to(device), text.to(device), 9, None, control=None, **more).cpu()


@pytest.mark.parametrize("model", DEVICES, indirect=True)
def test_the_call_with_odd_sides(model, reference):
    x, sigmas, text = inputs(5, 9)
    wrapped = torch.cat([x, x[:, :, :1]], 2)
    expected = by_diffusers(reference, torch.cat([wrapped, wrapped[..., :1]], 3), sigmas, text)[:, :, :5, :9]
    assert psnr(call(model, x, sigmas, text), expected) > 90


class ZImageControlPatch:
    image, inpaint_image, mask = torch.zeros(1, 8, 8, 3), None, None

    def __init__(self):
        self.seen = []

    def __call__(self, given):
        self.seen.append((given["block_type"], given["block_index"], given["pe"].shape, given["vec"].shape))
        if (given["block_type"], given["block_index"]) == ("double_block", 0):
            given["img"][:, :15] += 0.5


@pytest.mark.parametrize("model", DEVICES, indirect=True)
def test_a_control_patch_is_called_after_each_block_and_its_hint_is_added(model, reference):
    patch, hint = ZImageControlPatch(), torch.zeros(2, 64, 384)
    hint[:, :15] = 0.5
    options = {"patches": {"noise_refiner": [patch], "double_block": [patch]}}
    expected = by_diffusers(reference, *inputs(), controlnet_block_samples={0: hint})
    assert psnr(call(model, *inputs(), transformer_options=options), expected) > 90
    places = [(place, index) for place in ("noise_refiner", "double_block") for index in (0, 1)]
    assert patch.seen == [(*each, (1, 32, 1, 64, 2, 2), (1, 256)) for each in places] * 2


def adapter(name, *weights):
    return SimpleNamespace(name=name, weights=weights)


def test_a_lora_on_a_slice_of_qkv_and_a_difference(model):
    generator = torch.Generator().manual_seed(0)
    up, down, difference = (torch.randn(size, generator=generator) / 4 for size in ((384, 2), (2, 384), (384,)))
    own = {
        "diffusion_model.layers.1.attention.qkv.weight": [
            (0.5, adapter("lora", up, down, 3.0, None, None, None), 1.0, (0, 768, 384), None)
        ],
        "diffusion_model.layers.0.ffn_norm1.weight": [(2.0, ("diff", (difference,)), 1.0, None, None)],
    }
    model.transformer.use_loras(HostLoras(model.transformer.part).convert(patches.changes_of(own)))
    changed = tiny.make_reference()
    changed.transformer.layers[1].attention.to_v.weight.data += 0.5 * 3 / 2 * up @ down
    changed.transformer.layers[0].ffn_norm1.weight.data += 2 * difference
    assert psnr(call(model, *inputs()), by_diffusers(changed, *inputs())) > 90


@pytest.mark.parametrize("model", DEVICES, indirect=True)
@torch.inference_mode()
def test_a_new_strength_keeps_the_lora_and_any_other_change_does_not(model, reference):
    generator = torch.Generator().manual_seed(0)
    up, down = (torch.randn(size, generator=generator) / 4 for size in ((384, 2), (2, 384)))
    loras = HostLoras(model.transformer.part)

    def apply(strength, alpha=2.0, first_row=0):
        entry = strength, adapter("lora", up, down, alpha, None, None, None), 1.0, (0, first_row, 384), None
        active = loras.convert(patches.changes_of({"diffusion_model.layers.1.attention.qkv.weight": [entry]}))
        model.transformer.use_loras(active)
        changed = copy.deepcopy(reference)
        attention = changed.transformer.layers[1].attention
        (attention.to_k if first_row else attention.to_q).weight += strength * alpha / 2 * up @ down
        assert psnr(call(model, *inputs()), by_diffusers(changed, *inputs())) > 90
        [(lora, _)] = active
        return lora

    assert apply(1) is apply(0.5) is apply(-2)
    apply(-2, alpha=1.0)
    apply(-2, alpha=1.0, first_row=384)
    up *= 2
    apply(-2, alpha=1.0, first_row=384)


ONES = torch.ones(384, 2), torch.ones(2, 384)


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ((1, adapter("lora", *ONES, None, None, torch.ones(384, 1), None), 1, None, None), "DoRA"),
        ((1, adapter("oft", ONES[0]), 1, None, None), "oft"),
        ((1, adapter("lora", ONES[0][1:], ONES[1], None, None, None, None), 1, None, None), "this kind of LoRA"),
        ((0.5, [(ONES[0], None)], 0.5, None, None), "merge"),
        ((1, ("set", (ONES[0],)), 1, None, None), "change of weights"),
    ],
)
def test_a_change_of_weights_that_we_cannot_make_is_refused(model, entry, named):
    with pytest.raises(Unsupported, match=named):
        HostLoras(model.transformer.part).convert(
            patches.changes_of({"diffusion_model.layers.0.attention.out.weight": [entry]})
        )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rope_options": {"scale_x": 2}}, "rope_options"),
        ({"optimized_attention_override": print}, "optimized_attention_override"),
        ({"patches": {"double_block": [print]}}, "the patch"),
        ({"wrappers": {"apply_model": {"torch.compile": [print]}}}, "the wrapper torch.compile"),
    ],
)
def test_an_option_that_we_would_drop_is_refused_even_in_the_middle_of_sampling(model, options, named):
    with pytest.raises(Unsupported, match=named):
        patches.require_plain_options(options)
    with pytest.raises(InputError, match=named):
        call(model, *inputs(), transformer_options=options)


def test_other_models_loaders_hooks_and_conditions_are_refused():
    next_dit = type("NextDiT", (torch.nn.Sequential,), {"pad_tokens_multiple": 32})(torch.nn.ReLU())
    empty = dict.fromkeys(["hook_patches", "injections", "weight_wrapper_patches", "object_patches"], ())
    patcher = type("ModelPatcher", (), empty | {"get_additional_models_with_key": lambda *_: []})()
    patches.require_z_image(next_dit)
    patches.require_no_hooks(next_dit)
    patches.require_plain_patcher(patcher)
    patches.require_plain_conditions({"positive": [{"cross_attn": 1}], "negative": None})
    next_dit.pad_tokens_multiple, patcher.object_patches = None, {"diffusion_model.layers.0": 1}
    next_dit[0].register_forward_hook(print)
    for check, given, named in [
        (patches.require_z_image, next_dit, "other than Z-Image"),
        (patches.require_no_hooks, next_dit, "the hook on 0"),
        (patches.require_plain_patcher, patcher, "a replaced diffusion_model.layers.0"),
        (patches.require_plain_patcher, SimpleNamespace(), "this loader"),
        (patches.require_plain_conditions, {"positive": [{"reference_latents": [1]}]}, "reference pictures"),
    ]:
        with pytest.raises(Unsupported, match=named):
            check(given)


class LoadedModel:
    def __init__(self, is_dynamic, network=None):
        self.freed = []
        self.model = SimpleNamespace(model=network, offload_device="cpu", is_dynamic=lambda: is_dynamic)
        self.model.partially_unload = lambda _, size: self.freed.append(size)

    def model_unload(self, memory_to_free):
        return True


@pytest.mark.parametrize(("available", "is_kept"), [(math.inf, True), (0, False)])
def test_the_text_encoder_stays_pinned_while_we_sample_if_main_memory_has_room(monkeypatch, available, is_kept):
    monkeypatch.setattr(devices, "available_host_bytes", lambda: available)
    stock = SimpleNamespace(model=object())
    encoder, others = LoadedModel(True), [LoadedModel(False), LoadedModel(True, stock.model), LoadedModel(True)]
    others[-1].model = None
    with contextlib.suppress(KeyboardInterrupt), keeping_pinned_weights([encoder, *others], stock):
        assert encoder.model_unload(5) is not is_kept
        assert all(each.model_unload(5) for each in others)
        raise KeyboardInterrupt
    assert encoder.model_unload(7)
    assert encoder.freed == ([5] if is_kept else [])


def test_installing_writes_the_node_and_replaces_nothing_of_the_users(zimage):
    assert "has no custom_nodes folder" in zimage("comfyui", "install", ".").err
    Path("portable/ComfyUI/custom_nodes").mkdir(parents=True)
    folder = Path(zimage("comfyui", "install", "portable").out.strip())
    assert folder == Path("portable/ComfyUI/custom_nodes", installing.FOLDER)
    [workflow] = folder.glob("example_workflows/*.json")
    assert "ZImageAccelerate" in [node["type"] for node in json.loads(workflow.read_text())["nodes"]]
    workflow.write_text("mine")
    assert (zimage("comfyui", "install", "portable/ComfyUI").code, workflow.read_text()) == (0, "mine")
    (folder / "__init__.py").write_text("mine")
    assert (zimage("comfyui", "install", "portable").code, (folder / "__init__.py").read_text()) == (2, "mine")
