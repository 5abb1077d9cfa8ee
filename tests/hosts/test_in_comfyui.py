"""Whole workflows through the HTTP API of a real ComfyUI, on a CPU in FP32 and on a GPU with its defaults.

To run these, set COMFYUI_FOLDER to its checkout, and COMFYUI_PYTHON to its interpreter if that is another.
"""

import functools
import json
import os
import shutil
import subprocess
import sys

import diffusers
import pytest
import random_checkpoint as published
import tiny
import torch
from comfyui_server import Workflow, serving
from safetensors.torch import load_file
from tiny import ROOT, psnr

from zimage.hosts.comfyui import installing

pytestmark = pytest.mark.skipif("COMFYUI_FOLDER" not in os.environ, reason="needs ComfyUI, in COMFYUI_FOLDER")
SMALL = {"dim": 1152, "n_heads": 9, "n_kv_heads": 9}
PASSED_THROUGH = "ComfyUI's own code runs"
# In BF16 a latent is about 40 dB from FP32's. With another shift or without its LoRA, it is under 20.
SAME_PICTURE = 25


def write_models(base):
    for name in ("diffusion_models", "loras", "vae", "model_patches"):
        (base / "models" / name).mkdir(parents=True)
    torch.manual_seed(0)
    vae = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}
    reference = tiny.make_reference(transformer=SMALL, vae=vae)
    tensors = tiny.single_file_tensors(reference)
    model = tiny.save(base / "models/diffusion_models/small.safetensors", tensors["diffusion_model"])
    # ComfyUI's ControlNet patch counts on 30 layers.
    deep = {name: each.bfloat16() for name, each in tensors["diffusion_model"].items()}
    last = {name.removeprefix("layers.1."): each for name, each in deep.items() if name.startswith("layers.1.")}
    deep |= {f"layers.{index}.{name}": each.roll(index) for index in range(2, 30) for name, each in last.items()}
    tiny.save(model.with_stem("deep"), deep)
    for quant in ("int8", "fp8"):
        convert = ["convert", "--diffusion-model", model, "--quant", quant, "-o", model.with_stem(quant)]
        subprocess.run([sys.executable, "-m", "zimage", *convert, "--device", "cpu"], cwd=ROOT, check=True)
    tiny.save(base / "models/vae/ae.safetensors", tensors["vae"])
    for seed in (1, 2):
        lora = tiny.spelled(tiny.make_lora(reference, seed), alpha=2.0)
        tiny.save(base / f"models/loras/lora{seed}.safetensors", lora)
    others = {"feed_forward.w1.lokr_w1": (4, 4), "feed_forward.w1.lokr_w2_a": (768, 2), "ffn_norm1.diff": (1152,)}
    others |= {"feed_forward.w1.lokr_w2_b": (2, 288), "adaLN_modulation.0.diff_b": (4608,)}
    others |= {
        f"attention.to_v.hada_w{n}_{side}": size for n in "12" for side, size in [("a", (1152, 2)), ("b", (2, 1152))]
    }
    lycoris = {f"diffusion_model.layers.0.{name}": 0.2 * torch.randn(size) for name, size in others.items()}
    lycoris["diffusion_model.layers.0.feed_forward.w1.alpha"] = torch.tensor(1.0)
    tiny.save(base / "models/loras/lycoris.safetensors", lycoris)
    dora = {"diffusion_model.layers.0.feed_forward.w2.dora_scale": torch.full((1152, 1), 2.0)}
    tiny.save(base / "models/loras/dora.safetensors", lora | dora)
    net = diffusers.ZImageControlNetModel([0, 10, 20], [0, 1], 33, "control_noise_refiner", **SMALL)
    weights = {name: published.random_values(name, each.shape).float() for name, each in net.state_dict().items()}
    tiny.save(base / "models/model_patches/union.safetensors", weights)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    write_models(base)
    for name in ("custom_nodes", "input"):
        (base / name).mkdir()
    shutil.copy(ROOT / "tests/support/comfyui_extras.py", base / "custom_nodes")
    tiny.photo(96, 64).save(base / "input/photo.png")
    tiny.box_mask((96, 64), (8, 8, 56, 40)).convert("RGB").save(base / "input/mask.png")
    return base


@pytest.fixture(scope="module")
def comfyui(base):
    with serving(base, "--cpu", "--fp32-unet") as server:
        yield server


@pytest.fixture(scope="module")
def on_gpu(base):
    with serving(base) as server:
        yield server


@pytest.fixture(params=["comfyui", pytest.param("on_gpu", marks=pytest.mark.gpu)])
def on_each_device(request):
    return request.getfixturevalue(request.param)


class Graph(Workflow):
    def model(self, name="small"):
        return self.add("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")

    def lora(self, model, name, strength=0.8):
        return self.add("LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=strength)

    def text(self, tokens=11):
        return self.add("RandomText", tokens=tokens, seed=tokens)

    def empty(self, width=96, batch=1):
        return self.add("EmptySD3LatentImage", width=width, height=64, batch_size=batch)

    def vae(self):
        return self.add("VAELoader", vae_name="ae.safetensors")

    def sample(self, model, latent=None, **changes):
        settings = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
        inputs = {"positive": self.text(), "negative": self.text(44), "latent_image": latent or self.empty()}
        return self.add("KSampler", model=model, **settings | inputs | changes)


def graph_of(workflow, **choices):
    """With no choices, the node is bypassed."""
    graph = Graph()

    def node(model):
        return graph.add("ZImageAccelerate", model=model, **{"attention": "exact"} | choices) if choices else model

    graph.add("SaveLatent", samples=workflow(graph, node), filename_prefix=os.urandom(4).hex())
    return graph


def run(comfyui, workflow, **choices):
    """Returns the latent, and what ComfyUI printed meanwhile."""
    before = len(comfyui.log)
    history = comfyui.run(graph_of(workflow, **choices))
    [[saved]] = (each["latents"] for each in history["outputs"].values() if "latents" in each)
    return load_file(comfyui.base / "output" / saved["filename"])["latent_tensor"], comfyui.log[before:]


def closeness(latent, exact):
    return psnr(latent, exact, exact.std().item())


def plain(graph, node):
    return graph.sample(node(graph.model()))


def plain_with_seed(seed):
    return lambda graph, node: graph.sample(node(graph.model()), seed=seed)


def guided_batch_of_an_odd_size(graph, node):
    latent = graph.add(
        "LatentUpscale", samples=graph.empty(batch=2), upscale_method="area", width=88, height=72, crop="center"
    )
    return graph.sample(node(graph.model()), latent, cfg=3, negative=graph.text(22), sampler_name="res_multistep")


def loras_on_both_sides(graph, node):
    model = graph.lora(node(graph.lora(graph.model(), "lora1")), "lora2", -0.5)
    return graph.sample(model, cfg=2)


def another_shift(graph, node):
    return graph.sample(graph.add("ModelSamplingAuraFlow", model=node(graph.model()), shift=5))


def other_kinds_of_lora(graph, node):
    return graph.sample(graph.lora(node(graph.model()), "lycoris"))


def a_mask(graph, node):
    latent = graph.add("VAEEncode", pixels=graph.add("LoadImage", image="photo.png"), vae=graph.vae())
    mask = graph.add("LoadImageMask", image="mask.png", channel="red")
    return graph.sample(node(graph.model()), graph.add("SetLatentNoiseMask", samples=latent, mask=mask), denoise=0.8)


def a_custom_sampler(graph, node):
    model = node(graph.model())
    return graph.add(
        "SamplerCustomAdvanced",
        noise=graph.add("RandomNoise", noise_seed=1),
        guider=graph.add("BasicGuider", model=model, conditioning=graph.text()),
        sampler=graph.add("KSamplerSelect", sampler_name="heun"),
        sigmas=graph.add("BasicScheduler", model=model, scheduler="beta", steps=2, denoise=1),
        latent_image=graph.empty(),
    )


def a_control_net_and_a_lora(graph, node):
    """The control image has another size, so the patch loads the VAE in the middle of a step."""
    inputs = {"model_patch": graph.add("ModelPatchLoader", name="union.safetensors"), "vae": graph.vae()}
    inputs |= {"image": graph.add("LoadImage", image="photo.png"), "strength": 0.7}
    model = graph.add("ZImageFunControlnet", model=graph.lora(node(graph.model("deep")), "lora1"), **inputs)
    return graph.sample(model, graph.empty(80, batch=2), cfg=2)


def a_step_cache(graph, node, steps=5):
    settings = {"reuse_threshold": 3, "start_percent": 0, "end_percent": 1, "verbose": False}
    return graph.sample(graph.add("EasyCache", model=node(graph.model()), **settings), steps=steps)


WORKFLOWS = [
    plain,
    guided_batch_of_an_odd_size,
    loras_on_both_sides,
    other_kinds_of_lora,
    a_mask,
    a_custom_sampler,
    a_control_net_and_a_lora,
]


@pytest.mark.parametrize("workflow", [another_shift, *WORKFLOWS, a_step_cache])
def test_a_workflow_gives_the_stock_latent_and_leaves_the_stock_model_unharmed(comfyui, workflow):
    (before, _), (ours, log), (after, _) = (run(comfyui, workflow, **each) for each in ({}, {"quant": "none"}, {}))
    assert PASSED_THROUGH not in log
    assert "not loaded" not in log
    assert not torch.equal(ours, before), "the stock model drew it"
    assert closeness(ours, before) > 80
    assert torch.equal(after, before)


@pytest.mark.gpu
@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_on_a_gpu_a_workflow_is_as_near_to_fp32_as_the_stock_latent_is(comfyui, on_gpu, workflow):
    exact, _ = run(comfyui, workflow)
    (before, _), (ours, log), (after, _) = (run(on_gpu, workflow, **each) for each in ({}, {"quant": "none"}, {}))
    assert PASSED_THROUGH not in log
    assert not torch.equal(ours, before), "the stock model drew it"
    assert closeness(ours, exact) > closeness(before, exact) - 1 > SAME_PICTURE
    assert torch.equal(after, before)


@pytest.mark.gpu
def test_on_a_gpu_a_step_cache_skips_the_same_step_as_with_the_stock_model(on_gpu):
    """FP32 is no reference here, since in that type EasyCache adds to the sampler's own input."""
    # With five steps, one decision is so near the threshold that BF16's rounding could turn it.
    workflow = functools.partial(a_step_cache, steps=3)
    (theirs, their_log), (ours, log) = run(on_gpu, workflow), run(on_gpu, workflow, quant="none")
    assert ("skipped 1/3" in their_log, "skipped 1/3" in log, PASSED_THROUGH in log) == (True, True, False)
    assert closeness(ours, theirs) > SAME_PICTURE


@pytest.mark.gpu
def test_unloading_the_stock_model_does_not_leak_its_shift_into_later_pictures(comfyui, on_gpu):
    """With dynamic VRAM, ComfyUI's own loading does leak it. So no other test gives the stock model a shift."""
    run(on_gpu, plain_with_seed(2), quant="none")
    run(on_gpu, another_shift)
    for workflow in (plain_with_seed(3), plain_with_seed(4), another_shift, plain_with_seed(5)):
        assert closeness(run(on_gpu, workflow, quant="none")[0], run(comfyui, workflow)[0]) > SAME_PICTURE


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "has_graphs"),
    [([], False), (["--disable-cuda-malloc"], True), (["--disable-cuda-malloc", "--disable-cuda-graphs"], False)],
)
def test_its_flags_decide_whether_steps_are_graphs(base, comfyui, flags, has_graphs):
    def five_steps(graph, node):
        return graph.sample(node(graph.model()), steps=5)

    with serving(base, *flags) as server:
        ours, log = run(server, five_steps, quant="none")
    assert ("zimage has a CUDA graph" in log) == has_graphs
    assert closeness(ours, run(comfyui, five_steps)[0]) > SAME_PICTURE


@pytest.mark.parametrize(
    ("name", "quant", "rival"),
    [("small", "int8", "int8"), ("int8", "none", "int8"), ("fp8", "none", "fp8"), ("fp8", "fp8", "fp8")],
)
def test_a_quantised_model_with_a_lora_loses_less_than_in_comfyui(comfyui, on_each_device, name, quant, rival):
    def with_lora(name):
        return lambda graph, node: graph.sample(graph.lora(node(graph.model(name)), "lora1"))

    (exact, _), (theirs, _) = run(comfyui, with_lora("small")), run(on_each_device, with_lora(rival))
    ours, log = run(on_each_device, with_lora(name), quant=quant)
    assert PASSED_THROUGH not in log
    assert psnr(ours, exact) > psnr(theirs, exact) > psnr(run(comfyui, plain)[0], exact)


def scaled_positions(graph, node):
    scales = {f"{what}_{axis}": value for what, value in (("scale", 2), ("shift", 0)) for axis in "xyt"}
    return graph.sample(graph.add("ScaleROPE", model=node(graph.model()), **scales))


def a_dora(graph, node):
    return graph.sample(graph.lora(node(graph.model()), "dora"))


def a_merge(graph, node):
    model = graph.model()
    return graph.sample(node(graph.add("ModelMergeSimple", model1=model, model2=graph.lora(model, "lora1"), ratio=0.5)))


@pytest.mark.parametrize(
    ("workflow", "named"), [(scaled_positions, "rope_options"), (a_dora, "DoRA"), (a_merge, "merge")]
)
def test_what_we_cannot_honour_is_passed_through_with_a_message(on_each_device, workflow, named):
    (theirs, _), (ours, log) = run(on_each_device, workflow), run(on_each_device, workflow, quant="int8")
    assert (PASSED_THROUGH in log, named in log) == (True, True)
    assert torch.equal(ours, theirs)


def test_cancel_and_unloading_leave_it_working(on_each_device):
    comfyui = on_each_device
    expected, _ = run(comfyui, plain, quant="none")
    endless = graph_of(lambda graph, node: graph.sample(node(graph.model()), steps=9000), quant="none")
    prompt = comfyui.queue(endless)
    comfyui.wait_for(lambda: "/9000" in comfyui.log)
    comfyui.http.post("/interrupt")
    assert "execution_interrupted" in dict(comfyui.history(prompt)["status"]["messages"])
    comfyui.http.post("/free", json={"unload_models": True})
    again, _ = run(comfyui, lambda graph, node: graph.sample(node(graph.model()), denoise=0.99999), quant="none")
    assert torch.equal(again, expected)


def test_the_example_workflow_is_listed_and_fits_the_nodes(comfyui):
    assert comfyui.http.get("/workflow_templates").json()[installing.FOLDER] == ["Z-Image Turbo on zimage"]
    known = comfyui.http.get("/object_info").json()
    for node in json.loads(installing.WORKFLOW.read_text())["nodes"]:
        declared = known[node["type"]]
        assert [each["type"] for each in node["outputs"]] == declared["output"][: len(node["outputs"])]
        assert all(declared["input"]["required"][each["name"]][0] == each["type"] for each in node["inputs"])
