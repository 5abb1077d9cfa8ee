"""ComfyUI saves pictures of a small model, and `--from` draws the same ones."""

import json
import os
import subprocess
import sys

import pytest
import run_comfyui_graphs as runner
import tiny
from comfyui_graphs import ADVANCED, CUSTOM, FROM_PHOTO, PLAIN, SAMPLING, TWO_PASSES, graph, node, wire

COMFYUI = os.environ.get("COMFYUI_FOLDER")
pytestmark = pytest.mark.skipif(not COMFYUI, reason="needs ComfyUI's checkout in COMFYUI_FOLDER")

LORA = {"lora_name": "film.safetensors", "strength_model": 0.8, "strength_clip": 0.5}
GRAPHS = {
    "plain": PLAIN,
    "no shift": graph(sampler={"model": wire("unet")}),
    "guidance": graph(
        negative=node("CLIPTextEncode", clip=wire("clip"), text="a \\(blurry\\) photo"),
        sampler={"cfg": 2.5, "negative": wire("negative"), "sampler_name": "dpmpp_2m", "scheduler": "normal"},
    ),
    "weights": graph(text={"text": "a (copper:1.3) [kettle]"}),
    "escapes": graph(text={"text": "a kettle \\(copper\\) \\[old\\]"}),
    "a tag as words": graph(text={"text": " a kettle <lora:film:0.8> "}),
    "a seed of 64 bits": graph(sampler={"seed": 2**64 - 12345, "sampler_name": "heun"}),
    "linked values": graph(
        words=node("PrimitiveStringMultiline", value="on a stove"),
        joined=node("StringConcatenate", string_a="a pot", string_b=wire("words"), delimiter=", "),
        chosen=node("ComfySwitchNode", switch=False, on_true=wire("words"), on_false=wire("joined")),
        text={"text": wire("chosen")},
    ),
    "a LoRA": graph(
        lora=node("LoraLoader", model=wire("unet"), clip=wire("clip"), **LORA),
        shift={"model": wire("lora")},
        text={"clip": wire("lora", 1)},
    ),
    "an older empty latent": graph(empty=node("EmptyLatentImage", width=52, height=32, batch_size=1)),
    "image to image": FROM_PHOTO,
    "image to image at a denoise of 1": graph(FROM_PHOTO, sampler={"denoise": 1, "scheduler": "ddim_uniform"}),
    "denoise on an empty latent": graph(sampler={"denoise": 0.5}),
    "denoise with extra steps": graph(sampler={"denoise": 0.4, "scheduler": "ddim_uniform", "sampler_name": "ddim"}),
    "KSamplerAdvanced": ADVANCED,
    "SamplerCustomAdvanced": CUSTOM,
    "sigmas of the bare model": graph(CUSTOM, sigmas={"model": wire("unet"), "scheduler": "ddim_uniform"}),
    "SamplerCustom": graph(
        CUSTOM,
        sampler=node(
            "SamplerCustom",
            **SAMPLING,
            cfg=1,
            noise_seed=5,
            add_noise=True,
            sampler=wire("select"),
            sigmas=wire("sigmas"),
        ),
    ),
    "two passes": TWO_PASSES,
    "two passes to a size": graph(
        TWO_PASSES,
        enlarge=node("ImageScale", image=wire("decode"), upscale_method="lanczos", width=96, height=0, crop="center"),
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """ComfyUI's folders, with a picture of each graph in `output`."""
    base = tmp_path_factory.mktemp("comfyui")
    reference = tiny.make_reference(
        text_encoder=runner.TEXT_ENCODER | {"head_dim": 128},
        transformer={"dim": runner.WIDTH, "n_heads": runner.HEADS, "n_kv_heads": runner.HEADS, "n_layers": 1},
        vae={"block_out_channels": [runner.VAE_WIDTH * times for times in (1, 2, 4, 4)], "layers_per_block": 2},
    )
    tensors = tiny.single_file_tensors(reference)
    for name, weights in {
        "diffusion_models/z_image_turbo_bf16.safetensors": tensors["diffusion_model"],
        "text_encoders/qwen_3_4b.safetensors": tensors["llm"],
        "vae/ae.sft": tensors["vae"],
        "loras/film.safetensors": tiny.spelled(tiny.make_lora(reference)),
    }.items():
        (base / "models" / name).parent.mkdir(parents=True)
        tiny.save(base / "models" / name, weights)
    reference.tokenizer.save_pretrained(base / "tokenizer")
    (base / "input").mkdir()
    tiny.photo(64, 48).save(base / "input/photo.png")
    for name, each in GRAPHS.items():
        (base / f"{name}.json").write_text(json.dumps(graph(each, save={"filename_prefix": name})))
    command = [sys.executable, runner.__file__, COMFYUI, base, base / "tokenizer", *base.glob("*.json")]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=base)
    assert result.returncode == 0, result.stderr[-3000:]
    return base


@pytest.mark.parametrize("name", GRAPHS)
def test_it_is_comfyuis_picture(zimage, base, name):
    theirs = base / f"output/{name}_00001_.png"
    photo = ["-i", base / "input/photo.png"] if "photo" in GRAPHS[name] else []
    model = ["--models-dir", base, "--tokenizer", base / "tokenizer", "--device", "cpu", "--dtype", "float32"]
    run = zimage("generate", "--from", theirs, *photo, *model, "-o", "ours.png")
    assert (run.code, "may differ" in run.err) == (0, False), run.err
    # ComfyUI rounds its pixels down, and we round to the nearest. A second pass starts from such pixels.
    most_levels = 1 if "second" not in GRAPHS[name] else 2
    assert round(255 * abs(tiny.pixels("ours.png") - tiny.pixels(theirs)).max()) <= most_levels
