"""Every trainer's files, against diffusers with PEFT or against weights merged by hand."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file
from tiny import DEVICES, lacks_fp8, make_lora, paint, placed, psnr, spelled, squeezed

from zimage import ZImagePipeline, ops
from zimage.checkpoint import reader
from zimage.checkpoint.lora.deltas import Delta
from zimage.checkpoint.lora.reading import Lora
from zimage.checkpoint.reader import Reader
from zimage.engine.autoencoder import Autoencoder
from zimage.errors import CheckpointError, InputError
from zimage.loading.streaming import Home
from zimage.request.request import Request

EXTRACTED_JUNK = {
    "diffusion_model.norm_final.diff": torch.ones(384),
    "text_encoders.qwen3_4b.transformer.model.norm.diff": torch.zeros(64),
    "text_encoders.qwen3_4b.transformer.model.layers.0.mlp.up_proj.lora_up.weight": torch.zeros(96, 4),
    "text_encoders.qwen3_4b.transformer.model.layers.0.mlp.up_proj.lora_down.weight": torch.ones(4, 64),
}


@pytest.fixture(autouse=True)
def several_runs_a_tensor(monkeypatch):
    monkeypatch.setattr(reader, "CONVERTED_VALUES", 1)


@pytest.fixture(scope="module")
def factors(reference):
    return make_lora(reference)


@pytest.fixture
def own(folder):
    return placed(ZImagePipeline.from_pretrained(folder, dtype=torch.float32), "cpu")


def merged(deltas):
    """diffusers' picture with these added to its weights."""
    pipe = tiny.make_reference()
    for name, delta in deltas.items():
        pipe.transformer.state_dict()[name] += delta
    return pipe


def products(factors, scale=1.0):
    return {f"{module}.weight": scale * up @ down for module, (down, up) in factors.items()}


def underscored(module):
    return module.replace(".", "_")


def joined_qkv(factors):
    """As musubi converts it for ComfyUI: the downs stacked, and the ups on a diagonal."""
    joined = {name.replace("to_out.0", "out"): pair for name, pair in factors.items() if name[-4:-1] != "to_"}
    for name in (name[:-4] for name in factors if name.endswith("to_q")):
        downs, ups = zip(*(factors[f"{name}to_{letter}"] for letter in "qkv"), strict=True)
        joined[f"{name}qkv"] = torch.cat(downs), torch.block_diag(*ups)
    return joined


@pytest.mark.parametrize(
    ("spell", "scale"),
    [
        pytest.param(spelled, 1, id="ai-toolkit"),
        pytest.param(lambda f: spelled(f, "{}.lora_{}.default.weight"), 1, id="DiffSynth"),
        pytest.param(
            lambda f: spelled(f, "transformer.{}.lora_{}.weight", ("down", "up"), alpha=2), 0.5, id="OneTrainer"
        ),
        pytest.param(
            lambda f: spelled(f, "lora_unet_{}.lora_{}.weight", ("down", "up"), underscored, 8.0), 2, id="kohya"
        ),
        pytest.param(
            lambda f: spelled(joined_qkv(f), "lora_unet_{}.lora_{}.weight", ("down", "up"), underscored), 1, id="joined"
        ),
        pytest.param(
            lambda f: spelled(f, "lora_unet__{}.lora_{}.weight", ("down", "up"), underscored, 4.0), 1, id="VideoX-Fun"
        ),
        pytest.param(lambda f: spelled(f) | EXTRACTED_JUNK, 1, id="extracted"),
        pytest.param(lambda f: spelled(joined_qkv(f) | f), 1, id="joined and split"),
    ],
)
def test_each_trainers_spelling(own, factors, pipe, tmp_path, spell, scale):
    own.load_lora_weights(tiny.save(tmp_path / "lora.safetensors", spell(factors)))
    assert psnr(paint(own), paint(merged(products(factors, scale)))) > 80 > 40 > psnr(paint(own), paint(pipe))


def test_files_that_diffusers_and_peft_write(own, tmp_path):
    peft = pytest.importorskip("peft")
    theirs = tiny.make_reference()
    config = peft.LoraConfig(
        r=4,
        lora_alpha=3,
        alpha_pattern={"w2": 1},
        use_rslora=True,
        target_modules=["to_k", "w2"],
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(theirs.transformer, config)
    wrapped.save_pretrained(tmp_path / "peft")
    tensors = {key.removeprefix("base_model.model."): t for key, t in peft.get_peft_model_state_dict(wrapped).items()}
    theirs.save_lora_weights(tmp_path / "diffusers", tensors, transformer_lora_adapter_metadata=config.to_dict())
    for name in ("peft", "diffusers"):
        plain = paint(own)
        own.load_lora_weights(tmp_path / name)
        assert psnr(paint(own), paint(theirs)) > 80 > 50 > psnr(plain, paint(theirs))
        own.unload_lora_weights()


@pytest.mark.parametrize("quant", [None, "q8_0"])
@pytest.mark.parametrize("kind", ["DoRA", "LoHa", "LoKr", "LoKr of whole sides"])
def test_pefts_other_kinds(folder, tmp_path, kind, quant):
    peft = pytest.importorskip("peft")
    shared = {"r": 100 if "whole" in kind else 8, "target_modules": ["to_k", "w2", "w3"]}
    if kind == "DoRA":
        config = peft.LoraConfig(lora_alpha=16, use_dora=True, **shared)
    else:
        config = (peft.LoHaConfig if kind == "LoHa" else peft.LoKrConfig)(alpha=2 * shared["r"], **shared)
    theirs, generator = tiny.make_reference(), torch.Generator().manual_seed(0)
    plain, wrapped = paint(theirs), peft.get_peft_model(theirs.transformer, config)
    for name, weight in wrapped.named_parameters():
        if weight.requires_grad:
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = (
                1 + 0.2 * noise if "magnitude" in name else noise * ({"DoRA": 0.04, "LoHa": 0.2}.get(kind, 0.1))
            )
    wrapped.save_pretrained(tmp_path)
    own = ZImagePipeline.from_pretrained(folder, quant=quant).to("cpu")
    own.load_lora_weights(tmp_path)
    assert psnr(paint(own), paint(theirs)) > (50 if quant else 80) > 45 > psnr(plain, paint(theirs))


def test_lycoris_loha_and_a_dora_by_columns(own):
    from lycoris.modules.locon import LoConModule
    from lycoris.modules.loha import LohaModule

    theirs, tensors = tiny.make_reference(), {}
    block = theirs.transformer.layers[0]
    torch.manual_seed(0)
    for name, module in {
        "attention_to_v": LohaModule("a", block.attention.to_v, lora_dim=4, alpha=2),
        "feed_forward_w3": LoConModule(
            "b", block.feed_forward.w3, lora_dim=4, alpha=2, weight_decompose=True, wd_on_out=False
        ),
    }.items():
        for weight in module.parameters():
            weight.data += 0.15 * torch.randn_like(weight)
        tensors |= {f"lycoris_layers_0_{name}.{key}": value for key, value in module.state_dict().items()}
        module.apply_to()
    plain = paint(own)
    own.load_lora_weights(tensors)
    assert psnr(paint(own), paint(theirs)) > 80 > 50 > psnr(plain, paint(theirs))


@pytest.mark.parametrize("key", ["alpha", "lora_alpha", "transformer.lora_alpha"])
def test_an_alpha_in_the_header(own, factors, tmp_path, key):
    save_file(spelled(factors), tmp_path / "a.safetensors", {key: "2"})
    own.load_lora_weights(tmp_path / "a.safetensors")
    assert psnr(paint(own), paint(merged(products(factors, 0.5)))) > 80


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1e-4, 5e-4, 2e-3, 1e-2])
@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_a_faint_lora_is_not_rounded_away(files, tensors, reference, tmp_path, device, size, quant):
    stored = {name: tensor.bfloat16() for name, tensor in tensors["diffusion_model"].items()}
    named = files | {"diffusion_model": tiny.save(tmp_path / "turbo", stored)}
    pipe = ZImagePipeline.from_files(**named, dtype="bfloat16", quant=quant).to(device)
    down, up = make_lora(reference, size=size)[module := "layers.0.feed_forward.w2"]

    def weight():
        matrix = (
            pipe.engine._model.load(pipe.engine.prepare(Request(loras=pipe.loras, width=16, height=16)))
            .networks.transformer.weights.dit.layers[0]
            ._layer.down
        )
        return matrix.operands(torch.empty(0, device=device))[1].float().cpu().clone()

    before, delta = weight(), up @ down
    pipe.load_lora_weights(spelled({module: (down, up)}))
    assert ((weight() - before) * delta).sum() / delta.square().sum() == pytest.approx(1, abs=0.03)


def test_threads_that_change_the_loras_get_whole_pictures(own, reference):
    for name, seed in (("a", 1), ("b", 2)):
        own.load_lora_weights(spelled(make_lora(reference, seed)), name)

    def draw(name):
        own.set_adapters(name)
        return paint(own, num_inference_steps=2).tobytes()

    expected = {draw("a"), draw("b")}
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(draw, "ab" * 4)) <= expected


def test_a_tag_is_never_drawn_as_words(own):
    with pytest.raises(InputError, match=r"<lora:film:0\.8>.* would be drawn as words"):
        paint(own, "a cat <lora:film:0.8>")


def test_several_adapters_as_in_diffusers(own, reference, tmp_path):
    pytest.importorskip("peft")
    theirs = tiny.make_reference()
    for name, seed in (("a", 1), ("b", 2)):
        path = tiny.save(tmp_path / f"{name}.safetensors", spelled(make_lora(reference, seed)))
        for pipe in (own, theirs):
            pipe.load_lora_weights(str(tmp_path), weight_name=path.name, adapter_name=name)
    for names, weights in ((["a", "b"], [0.7, -0.4]), ("b", None)):
        for pipe in (own, theirs):
            pipe.set_adapters(names, weights)
        assert own.get_active_adapters() == theirs.get_active_adapters()
        assert psnr(paint(own), paint(theirs)) > 80


def test_lokr_and_whole_differences(own, reference):
    def noise(*shape):
        return torch.randn(shape, generator=generator) * 0.1

    generator = torch.Generator().manual_seed(0)
    w1, w2, a, b, outer, bias, norm = (
        noise(6, 4),
        noise(192, 96),
        noise(128, 2),
        noise(2, 48),
        noise(8, 8),
        noise(384),
        noise(384),
    )
    own.load_lora_weights(
        {
            **{
                f"diffusion_model.layers.0.attention.qkv.{k}": t
                for k, t in [("lokr_w1", w1), ("lokr_w2", w2), ("alpha", torch.tensor(torch.inf).half())]
            },
            **{
                f"lycoris_layers_1_feed_forward_w3.{k}": t
                for k, t in [("lokr_w1", outer), ("lokr_w2_a", a), ("lokr_w2_b", b), ("alpha", torch.tensor(12))]
            },
            "diffusion_model.x_embedder.diff_b": bias,
            "diffusion_model.layers.1.ffn_norm2.diff": norm,
        }
    )
    deltas = {
        f"layers.0.attention.to_{letter}.weight": part
        for letter, part in zip("qkv", torch.kron(w1, w2).chunk(3), strict=True)
    }
    deltas |= {"layers.1.feed_forward.w3.weight": 6 * torch.kron(outer, a @ b), "all_x_embedder.2-1.bias": bias}
    assert psnr(paint(own), paint(merged(deltas | {"layers.1.ffn_norm2.weight": norm}))) > 80


def pipelines(folder, files, device, zimage):
    yield ZImagePipeline.from_pretrained(folder).to(device)
    yield ZImagePipeline.from_pretrained(folder, quant="int8").to(device)
    yield ZImagePipeline.from_pretrained(folder, quant="q8_0").to(device)
    yield squeezed(folder, device, 1)
    for mode, name in (("int8", "a.safetensors"), ("fp8", "b.safetensors"), ("q5_1", "c.gguf")):
        zimage("convert", "--model", folder, "--quant", mode, "-o", name, "--device", "cpu")
        yield ZImagePipeline.from_files(name, model=folder).to(device)
    if not lacks_fp8(device):
        yield ZImagePipeline.from_files("b.safetensors", model=folder, quant="fp8").to(device)


@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_weight_takes_the_full_effect_and_gives_it_back(folder, files, reference, device, zimage):
    """The deltas are about a fifth of an INT8 step, so rounding to nearest would lose them.

    Rounding also adds noise that is larger than they are, so the effect is measured in the weights themselves.
    """
    factors = make_lora(reference, size=0.005)
    down, up = factors["layers.1.feed_forward.w2"]
    delta = up @ down

    def weight_and_latents(pipe):
        latents = paint(pipe, num_inference_steps=1, output_type="latent")
        block = pipe.engine._model.runner.networks.transformer.weights.blocks[-1]
        with Reader(pipe.device) as own_reader:
            matrix = (block._layer if block.home == Home.DEVICE else block._read(block.builder, own_reader)[0]).down
        identity = torch.eye(len(down.T), dtype=pipe.dtype, device=device)
        return ops.linear(*matrix.operands(identity)).T.float().cpu(), latents

    for pipe in pipelines(folder, files, device, zimage):
        weight, latents = weight_and_latents(pipe)
        pipe.load_lora_weights(spelled(factors))
        changed_weight, changed_latents = weight_and_latents(pipe)
        assert ((changed_weight - weight) * delta).sum() / delta.square().sum() == pytest.approx(1, abs=0.03)
        assert not torch.equal(changed_latents, latents)
        pipe.unload_lora_weights()
        assert torch.equal(weight_and_latents(pipe)[1], latents)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_with_a_lora_is_as_close_to_float32_as_without(folder, reference, factors, device):
    pipe = ZImagePipeline.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    without = psnr(paint(pipe), paint(reference))
    pipe.load_lora_weights(spelled(factors))
    assert psnr(paint(pipe), paint(merged(products(factors)))) > without - 1


def test_changes_use_the_same_thread(own, factors, monkeypatch):
    """On a GPU, each new thread or stream that multiplies would take a cuBLAS workspace for good."""
    threads, add_to = set(), Delta.add_to
    monkeypatch.setattr(Delta, "add_to", lambda *args: threads.add(threading.current_thread()) or add_to(*args))
    own.load_lora_weights(spelled(factors), "a")
    for strength in range(1, 5):
        own.set_adapters("a", strength)
        paint(own)
    assert len(threads - {threading.current_thread()}) == 1


def test_a_change_that_is_cut_short_is_mended(own, factors, pipe, monkeypatch):
    own.engine.load()
    own.load_lora_weights(spelled(factors))
    refills = own.engine._model.runner.networks.transformer.weights.blocks[-1].refills
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        name = list(refills)[-1]
        patch.setitem(refills, name, refills[name]._replace(run=lambda _: (_ for _ in ()).throw(KeyboardInterrupt)))
        paint(own)
    own.unload_lora_weights()
    assert np.array_equal(paint(own), paint(pipe))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight": torch.ones(4, 8)}, "no place for .*double_blocks"),
        ({"diffusion_model.layers.7.attention.to_q.lora_A.weight": torch.ones(4, 384)}, "no place for .*layers.7"),
        ({"lora_te_layers_0_self_attn_q_proj.lora_down.weight": torch.ones(4, 64)}, "no place for .*lora_te"),
        ({"diffusion_model.layers.0.attention.to_q.dora_scale": torch.ones(7, 1)}, r"magnitude \[7, 1\]"),
        ({"diffusion_model.layers.0.attention.to_q.alpha": torch.ones(2)}, r"alpha \[2\]"),
        ({"diffusion_model.layers.0.attention.to_q.alpha": torch.tensor(torch.inf)}, "an alpha of inf"),
        ({"transformer.layers.0.attention.to_q.lora_A.weight": torch.ones(4, 384)}, "no place for .*to_q.lora_A"),
        ({"diffusion_model.layers.0.attention.to_q.lora_A.weight": torch.ones(4, 3072)}, r"to_q has .*\[4, 3072\]"),
        ({"diffusion_model.layers.0.attention.to_q.lora_A.weight": None}, "to_q has up .* incomplete"),
        ({"diffusion_model.layers.0.attention.to_q.lora_A.weight": torch.full([4, 384], torch.nan)}, "NaN"),
    ],
)
def test_a_key_that_does_not_fit_refuses_the_file(own, factors, tmp_path, changes, message):
    tensors = {key: tensor for key, tensor in (spelled(factors) | changes).items() if tensor is not None}
    with pytest.raises(CheckpointError, match=f"odd.safetensors: .*{message}"):
        own.load_lora_weights(tiny.save(tmp_path / "odd.safetensors", tensors))
    assert own.get_active_adapters() == []


def test_other_mistakes(own, factors, files, tmp_path):
    with pytest.raises(CheckpointError, match="is not a LoRA"):
        own.load_lora_weights(files["vae"])
    save_file(
        spelled(factors),
        path := tmp_path / "a.safetensors",
        {"lora_adapter_metadata": json.dumps({"transformer.alpha_pattern": {"x": 1}})},
    )
    with pytest.raises(CheckpointError, match="alpha_pattern names x"):
        own.load_lora_weights(path)
    with pytest.raises(CheckpointError, match="give it to load_lora_weights"):
        ZImagePipeline.from_files(**files | {"diffusion_model": path})
    with pytest.raises(InputError, match="no adapter 'film'"):
        own.set_adapters("film")


def test_the_command_draws_while_the_file_is_hashed(zimage, folder, factors, monkeypatch):
    events, hashed, decode = [], Lora.sha256.fget, Autoencoder.decode
    monkeypatch.setattr(Lora, "sha256", property(lambda lora: events.append("hash") or hashed(lora)))
    monkeypatch.setattr(Autoencoder, "decode", lambda *given: events.append("decode") or decode(*given))
    tiny.save(Path("film.safetensors"), spelled(factors))
    run = zimage("generate", "--model", folder, "-p", "a", "-W", 16, "-H", 16, "--lora", "film.safetensors")
    assert (run.code, events) == (0, ["decode", "hash"])


def test_the_flag(zimage, folder, factors, own):
    names = "C:film.safetensors", "odd:0.5"
    for name in names:
        tiny.save(Path(name), spelled(factors))
    generate = [
        "generate",
        "--model",
        folder,
        "-p",
        "a lovely cat",
        "-W",
        80,
        "-H",
        48,
        "--steps",
        3,
        "--seed",
        0,
        "--device",
        "cpu",
    ]
    run = zimage(*generate, "--lora", f"{names[0]}:-0.5", "--lora", names[1], "-o", "a.png")
    assert "LoRA C:film.safetensors at -0.5, LoRA odd:0.5 at 1" in run.err
    assert psnr(tiny.pixels("a.png"), paint(merged(products(factors, 0.5)))[0]) > 55
    assert "a LoRA of" in zimage("inspect", names[1]).out
    for flag, message in [
        ("absent:1", "no LoRA file"),
        (f"{names[0]}:high", "not a number"),
        (f"{names[0]}:nan", "strength 'nan'"),
    ]:
        assert message in zimage(*generate, "--lora", flag).err
