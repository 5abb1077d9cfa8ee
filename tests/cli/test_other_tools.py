"""Another tool's picture gives its settings, or a message that names what is in the way. Nothing is lost in silence."""

import asyncio
import json
import math
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import serving
from comfyui_graphs import (
    ADVANCED,
    CUSTOM,
    FROM_PHOTO,
    PLAIN,
    PROMPT,
    SAMPLING,
    SCHEDULE,
    TWO_PASSES,
    graph,
    node,
    picture,
    wire,
)
from PIL import Image

from zimage.cli.runs import Drawing
from zimage.pictures.metadata import make_record, parameters_text
from zimage.pictures.other_tools import automatic1111
from zimage.pictures.other_tools.parameters import parse_parameters
from zimage.pictures.other_tools.reading import recipes_of
from zimage.pictures.other_tools.recipe import SAMPLERS_THAT_ADD_NOISE
from zimage.request.request import Request
from zimage.sampling.samplers import SAMPLERS
from zimage.serve import page_routes

FILES = [
    *("diffusion_models/z_image_turbo_bf16.safetensors", "text_encoders/qwen_3_4b.safetensors", "vae/ae.sft"),
    *("model_patches/union.safetensors", "loras/film.safetensors", "loras/ink.safetensors"),
]
MODEL = {"diffusion_model": "z_image_turbo_bf16", "llm": "qwen_3_4b", "vae": "ae"}
COMMON = {"prompt": PROMPT, "seed": 31, "steps": 3, "guidance": 0, "width": 48, "height": 32}
COMFYUI = COMMON | MODEL | {"sampler": "res_multistep", "scheduler": "simple", "shift": 5}


@pytest.fixture
def redraw(zimage, monkeypatch):
    """Runs `generate --from` as far as the drawing. It gives the settings and files in one dict, and stderr."""
    for name in FILES:
        Path("models", name).parent.mkdir(parents=True, exist_ok=True)
        Path("models", name).touch()
    # The result is to have only the files that the picture names.
    monkeypatch.setattr("zimage.cli.published_files.PUBLISHED", {})
    drawings = []
    monkeypatch.setattr(Drawing, "run_here", lambda drawing: drawings.append(drawing))

    def run(file, *flags):
        drawings.clear()
        result = zimage("generate", "--from", file, "--models-dir", "models", *flags)
        assert "Error" not in result.err
        if result.code:
            return SimpleNamespace(settings=None, err=result.err)
        [drawing] = drawings
        request = drawing.pictures.requests[0]
        settings = {name: value for name, value in request.given().items() if name not in ("loras", *request.images)}
        settings |= {
            name: getattr(drawing.spec, name).stem for name in (*MODEL, "control_net") if getattr(drawing.spec, name)
        }
        if request.loras:
            settings["loras"] = {lora.source.stem: lora.strength for lora in request.loras}
        return SimpleNamespace(settings=settings, err=result.err)

    return run


@pytest.fixture
def large_photo(redraw):
    Image.new("RGB", (1600, 800)).save("photo.jpg")


def advised(message):
    """Returns the flags that a message says to add."""
    return shlex.split(message.partition("To draw it without them, add ")[2].partition("\n")[0])


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


POWER_LORAS = {
    "PowerLoraLoaderHeaderWidget": {"type": "PowerLoraLoaderHeaderWidget"},
    "lora_1": {"on": True, "lora": "film.safetensors", "strength": 0.8},
    "lora_2": {"on": False, "lora": "gone.safetensors", "strength": 1},
    "\N{HEAVY PLUS SIGN} Add Lora": "",
}
CONTROLLED = graph(
    patch=node("ModelPatchLoader", name="union.safetensors"),
    edges=node("LoadImage", image="edges.png"),
    control=node(
        "ZImageFunControlnet",
        model=wire("unet"),
        model_patch=wire("patch"),
        vae=wire("vae"),
        image=wire("edges"),
        strength=0.9,
    ),
    shift={"model": wire("control")},
)
HIRES = {"hires": 2, "hires_seed": 7, "hires_steps": 2, "hires_strength": 0.3}
HIRES |= {"hires_sampler": "euler", "hires_scheduler": "beta"}
GRAPHS = {
    "plain": (PLAIN, {}),
    "KSamplerAdvanced": (ADVANCED, {}),
    "SamplerCustomAdvanced": (CUSTOM, {}),
    "sigmas of the bare model": (graph(CUSTOM, sigmas={"model": wire("unet")}), {"shift": 3}),
    "idle nodes": (
        graph(idle=node("UnetLoaderGGUF", unet_name="a.gguf"), other=node("Anything", model=wire("idle"))),
        {},
    ),
    "our node": (
        graph(
            fast=node("ZImageAccelerate", model=wire("unet"), quant="none", attention="exact"),
            shift={"model": wire("fast")},
        ),
        {},
    ),
    "linked values": (
        graph(
            words=node("PrimitiveStringMultiline", value="on a stove"),
            joined=node("StringConcatenate", string_a="a kettle", string_b=wire("words"), delimiter=" "),
            chosen=node("ComfySwitchNode", switch=False, on_true=wire("words"), on_false=wire("joined")),
            seed=node("Seed (rgthree)", seed=31),
            either=node("Any Switch (rgthree)", any_02=wire("shift"), any_03=wire("unet")),
            text={"text": wire("chosen")},
            sampler={"seed": wire("seed"), "model": wire("either")},
        ),
        {},
    ),
    "weights and escapes": (graph(text={"text": "a (red:1.3) \\(pot\\)"}), {"prompt": "a (red:1.3) (pot)"}),
    "a tag": (graph(text={"text": "a <lora:film:1>"}), {"prompt": "a <lora:film:1>", "tags_as_words": True}),
    "a seed of 64 bits": (graph(sampler={"seed": 2**63 + 31}), {}),
    "Power Lora Loader": (
        graph(
            lora=node("Power Lora Loader (rgthree)", model=wire("unet"), clip=wire("clip"), **POWER_LORAS),
            shift={"model": wire("lora")},
            text={"clip": wire("lora", 1)},
        ),
        {"loras": {"film": 0.8}},
    ),
    "denoise on an empty latent": (graph(sampler={"denoise": 0.5}), {"denoise": 0.5}),
    "two passes": (TWO_PASSES, HIRES),
    "a preview of the first pass": (graph(TWO_PASSES, shown=node("PreviewImage", images=wire("decode"))), HIRES),
    "one picture saved twice": (graph(twice=node("SendToChat", images=wire("decode"))), {}),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_is_followed_from_its_saved_picture(redraw, name):
    nodes, changes = GRAPHS[name]
    run = redraw(picture(prompt=nodes, parameters="the text loses\nSteps: 9, Seed: 1"))
    assert (run.settings, run.err) == (COMFYUI | changes, "")


def test_a_photo_is_asked_for_and_keeps_its_size(redraw, large_photo):
    file = picture(prompt=FROM_PHOTO)
    assert "--init-image: the picture 'photo.png'" in redraw(file).err
    assert redraw(file, "-i", "photo.jpg").settings == COMFYUI | {"denoise": 0.4, "width": 1600, "height": 800}
    own_strength = redraw(file, "-i", "photo.jpg", "--strength", 0.5, "-W", 64).settings
    assert own_strength == without(COMFYUI, "height") | {"steps": 7, "strength": 0.5, "width": 64}
    for name in ("strength", "init-image"):
        assert redraw(file, "--without", name).settings == without(COMFYUI, "width", "height") | {"steps": 7}


def test_an_enlarged_photo_is_not_tiled(redraw, large_photo):
    start = node("VAEEncode", pixels=wire("photo"), vae=wire("vae"))
    nodes = graph(TWO_PASSES, photo=FROM_PHOTO["photo"], empty=start)
    assert redraw(picture(prompt=nodes), "-i", "photo.jpg").settings["hires_tile"] == 0


def test_a_control_net(redraw, large_photo):
    measured = graph(
        CONTROLLED,
        size=node("GetImageSize", image=wire("edges")),
        empty={"width": wire("size"), "height": wire("size", 1)},
    )
    assert "--control-image: the picture 'edges.png'" in redraw(picture(prompt=measured)).err
    run = redraw("theirs.png", "--control-image", "photo.jpg")
    assert run.settings == COMFYUI | {"control_net": "union", "control_strength": 0.9, "width": 1600, "height": 800}
    assert "may differ from ComfyUI's" in run.err
    assert redraw(picture(prompt=CONTROLLED), "--without", "control-image").settings == COMFYUI


REFUSED = {
    "SeedVarianceEnhancer": (
        graph(
            noisy=node("SeedVarianceEnhancer", conditioning=wire("text"), seed=1), sampler={"positive": wire("noisy")}
        ),
        {},
    ),
    "FaceDetailer": (
        graph(face=node("FaceDetailer", image=wire("decode"), steps=9), save={"images": wire("face")}),
        {},
    ),
    "ModelSamplingSD3": (graph(shift=node("ModelSamplingSD3", model=wire("unet"), shift=9)), {"shift": 3}),
    "OtherSampler": (graph(sampler=node("OtherSampler", **SAMPLING, **SCHEDULE, seed=31)), {}),
    "OtherEncoder": (graph(text=node("OtherEncoder", clip=wire("clip"), prompt=PROMPT)), {}),
    "OtherSaver": (graph(save=node("OtherSaver", images=wire("decode"))), {}),
    "ConditioningZeroOut": (graph(sampler={"cfg": 2}), {"guidance": 1}),
    "batch_size": (graph(empty={"batch_size": 4}), {}),
    "new_input": (graph(sampler={"new_input": 1}), {}),
    "seed": (graph(shift={"seed": 1}), {}),
    "type": (graph(clip={"type": "flux2"}), {}),
    "start_at_step": (graph(ADVANCED, sampler={"start_at_step": 1}), {}),
    "end_at_step": (graph(ADVANCED, sampler={"end_at_step": 2}), {}),
    "upscale_method": (graph(TWO_PASSES, enlarge={"upscale_method": "bicubic"}), HIRES),
    "LatentUpscaleBy": (
        graph(TWO_PASSES, encode=node("LatentUpscaleBy", samples=wire("sampler"), scale_by=2)),
        HIRES,
    ),
    "latent handover": (graph(TWO_PASSES, second={"latent_image": wire("sampler")}), HIRES | {"hires": 1}),
    "second prompt": (
        graph(
            TWO_PASSES,
            sharp=node("CLIPTextEncode", clip=wire("clip"), text="sharp"),
            second={"positive": wire("sharp")},
        ),
        HIRES,
    ),
    "second loras": (
        graph(
            TWO_PASSES,
            lora=node("LoraLoaderModelOnly", model=wire("shift"), lora_name="ink.safetensors", strength_model=1),
            second={"model": wire("lora")},
        ),
        HIRES,
    ),
    "second vae": (graph(TWO_PASSES, other=node("VAELoader", vae_name="b.sft"), last={"vae": wire("other")}), HIRES),
    "third pass": (
        graph(
            TWO_PASSES,
            third=graph(sampler={"latent_image": wire("second")})["sampler"],
            last={"samples": wire("third")},
        ),
        HIRES,
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_of_a_graph_is_refused_by_name_and_the_way_out_keeps_all_else(redraw, name):
    nodes, changes = REFUSED[name]
    message = redraw(picture(prompt=nodes)).err
    assert (advised(message), "zimage comfyui install" in message) == (["--without", name], True)
    assert redraw("theirs.png", *advised(message)).settings == COMFYUI | changes


@pytest.mark.parametrize(
    ("changes", "flag", "value", "setting"),
    [
        ({"made": node("Writer", system="Describe it."), "text": {"text": wire("made")}}, "--prompt", PROMPT, {}),
        ({"made": node("Dice", seed=4), "sampler": {"seed": wire("made")}}, "--seed", 31, {}),
        ({"made": node("Seed (rgthree)", seed=-1), "sampler": {"seed": wire("made")}}, "--seed", 31, {}),
        ({"sampler": {"sampler_name": "lcm"}}, "--sampler", "euler", {"sampler": "euler"}),
        (
            {"made": node("Stack", model=wire("unet"), lora_a="ink.safetensors"), "shift": {"model": wire("made")}},
            "--lora",
            "ink:2",
            {"loras": {"ink": 2}},
        ),
    ],
)
def test_what_a_graph_does_not_hold_is_asked_for_even_without_its_node(redraw, changes, flag, value, setting):
    file = picture(prompt=graph(**changes))
    is_unknown = changes.get("made", {}).get("class_type") in ("Writer", "Dice", "Stack")
    dropped = ["--without", changes["made"]["class_type"]] if is_unknown else []
    assert f"\n  {flag}: " in redraw(file, *dropped).err
    assert redraw(file, *dropped, flag, value).settings == COMFYUI | setting


def test_of_several_saved_pictures_the_size_or_the_user_chooses(redraw):
    both = graph(TWO_PASSES, early=node("SaveImage", images=wire("decode")))
    assert redraw(picture(prompt=both)).settings == COMFYUI
    assert redraw(picture(prompt=both, size=(96, 64))).settings == COMFYUI | HIRES
    Path("both.json").write_text(json.dumps({"prompt": both}))
    assert "the nodes 'SaveImage save', 'SaveImage early'" in redraw("both.json").err
    assert redraw("both.json", "--without", "SaveImage save").settings == COMFYUI


def test_a_picture_names_no_path_outside_the_models_folder(redraw):
    outside = Path("outside.safetensors").absolute()
    outside.touch()
    for name in (str(outside), "../../outside.safetensors"):
        lora = node("LoraLoaderModelOnly", model=wire("unet"), lora_name=name, strength_model=1)
        message = redraw(picture(prompt=graph(unet={"unet_name": name}, lora=lora, shift={"model": wire("lora")}))).err
        assert f"--diffusion-model {name}\n  --lora {name}:1" in message


FORGE_LINE = "Steps: 3, Sampler: Euler, Schedule type: Beta, CFG scale: 1, Shift: 9, Seed: 31, Size: 48x32, RNG: CPU"
FORGE = COMMON | {"sampler": "euler", "scheduler": "beta", "shift": 9}
CPP_LINE = (
    "Steps: 3, CFG scale: 1.000000, Guidance: 3.500000, Eta: 0.000000, Seed: 31, Size: 48x32, Model: , RNG: cpu, "
    "Sampler: euler discrete, TE: qwen_3_4b.safetensors, Unet: z_image_turbo_bf16.safetensors, VAE: ae.sft, "
    "Version: stable-diffusion.cpp"
)
CPP = COMMON | MODEL | {"sampler": "euler", "scheduler": "discrete", "shift": 3}
TURBO = {"type": "checkpoint", "modelVersionId": 1, "modelName": "Z Image", "modelVersionName": "Turbo"}
SWARM = {"prompt": PROMPT, "seed": "31", "steps": 3, "cfgscale": 1.0, "width": 48, "height": 32, "negativeprompt": ""}
SWARM |= {"model": "z_image_turbo_bf16", "automaticvae": True, "swarm_version": "0.9.7.4"}
SWARMUI = COMMON | {"sampler": "euler", "scheduler": "simple", "shift": 3, "diffusion_model": "z_image_turbo_bf16"}
INVOKE = {"positive_prompt": PROMPT, "seed": 31, "steps": 3, "cfg_scale": 1, "width": 1024, "height": 1024}
INVOKE |= {"generation_mode": "z_image_txt2img", "scheduler": "euler", "app_version": "6.10.0", "ref_images": []}
INVOKE |= {"model": {"key": "k", "name": "z_image_turbo_bf16", "base": "z-image", "type": "main"}}
INVOKEAI = without(SWARMUI, "scheduler") | {"width": 1024, "height": 1024, "shift": pytest.approx(math.exp(1.15))}


def forge(more="", prompt=PROMPT, line=FORGE_LINE):
    return {"parameters": f"{prompt}\n{line}{more}"}


def cpp(line=CPP_LINE, prompt=PROMPT, **json_fields):
    return forge(f", SDCPP: {json.dumps(json_fields)}" if json_fields else "", prompt, line)


def civitai(*resources, metadata="{}"):
    line = "Steps: 3, Sampler: Undefined, CFG scale: 1, Seed: 31, Size: 48x32, Clip skip: 2, Created Date: 2026"
    return forge(f", Civitai resources: {json.dumps(resources)}, Civitai metadata: {metadata}", line=line)


def swarm(**changes):
    return {"parameters": json.dumps({"sui_image_params": SWARM | changes, "sui_extra_data": {}}, indent=2)}


def invoke(**changes):
    return {"invokeai_metadata": INVOKE | changes}


FORGE_HIRES = FORGE | {"hires": 2, "hires_strength": 0.5, "hires_steps": 3, "hires_seed": 31}
HIRES_FIELDS = ", Denoising strength: 0.5, Hires upscale: 2, Hires CFG Scale: 1.0, Hires Shift: 9"
TEXTS = {
    "Forge's modules": (forge(", Model: z_image_turbo_bf16, Module 1: ae, Module 2: qwen_3_4b"), FORGE | MODEL),
    "Forge's hires": (forge(HIRES_FIELDS + ", Hires upscaler: Lanczos, Hires Module 1: Use same choices"), FORGE_HIRES),
    "Forge's hires size": (forge(", Denoising strength: 0.5, Hires resize: 96x64"), FORGE_HIRES),
    "Forge's tags and escapes": (
        forge(', Lora hashes: "film: 1"\nTemplate: {a|b}', "{a} \\(pot\\) <lora:film:0.8>"),
        FORGE | {"prompt": "{a} (pot)", "loras": {"film": 0.8}},
    ),
    "Forge without emphasis": (forge(", Emphasis: None", "a (pot)"), FORGE | {"prompt": "a (pot)"}),
    "stable-diffusion.cpp": (cpp(prompt="POTS AND PANS"), CPP | {"prompt": "POTS AND PANS"}),
    "its default schedule": (cpp(CPP_LINE.replace(" discrete", "").replace("0.000000", "inf")), CPP),
    "its shift": (cpp(schema="sdcpp.image.params/v1", seed=31, sampling={"flow_shift": 2.5}), CPP | {"shift": 2.5}),
    "its sigmas": (
        cpp(CPP_LINE.replace(" discrete", ", Custom Sigmas: [0.9000, 0.5000, 0.0000]")),
        without(CPP, "steps", "scheduler") | {"sigmas": (0.9, 0.5), "shift": 1, "denoise": 1},
    ),
    "SwarmUI": (swarm(), SWARMUI),
    "SwarmUI's LoRAs": (
        swarm(loras=["film", "ink"], loraweights="0.5,2", sigmashift=6),
        SWARMUI | {"loras": {"film": 0.5, "ink": 2}, "shift": 6},
    ),
    "InvokeAI": (invoke(), INVOKEAI),
    "InvokeAI's LoRAs": (
        invoke(z_image_shift=2, loras=[{"model": {"name": "film"}, "weight": 0.75}]),
        INVOKEAI | {"shift": 2, "loras": {"film": 0.75}},
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_each_tools_fields_are_honoured(redraw, name):
    texts, settings = TEXTS[name]
    run = redraw(picture(**texts))
    assert (run.settings, run.err) == (settings, "")


@pytest.mark.parametrize(
    ("texts", "name", "settings"),
    [
        (forge(", ADetailer model: face"), "ADetailer model", FORGE),
        (forge(", Strength: 2, Steps: 3"), "Strength", FORGE),
        (forge(", Seed: 5"), "second Seed", FORGE),
        (forge(", Tiling"), "Tiling", FORGE),
        (forge("\nPostprocess: 2"), "Postprocess", FORGE),
        (forge(prompt="a (red) pot"), "word weights", FORGE | {"prompt": "a (red) pot"}),
        (forge(HIRES_FIELDS + ", Hires upscaler: Latent"), "Hires upscaler", FORGE_HIRES),
        (forge(HIRES_FIELDS.replace("Shift: 9", "Shift: 3")), "Hires Shift", FORGE_HIRES),
        (forge(", Hires Shift: 3"), "Hires Shift", FORGE),
        (cpp(CPP_LINE + ", Skip layers: [7, 8, 9, ]"), "Skip layers", CPP),
        (cpp(CPP_LINE.replace("Eta: 0.0", "Eta: 0.5")), "Eta", CPP),
        (cpp(models={"control_net": "union"}), "SDCPP.models.control_net", CPP),
        (civitai(TURBO, {"type": "embed", "modelName": "Easy"}), "Easy", COMMON),
        (civitai(TURBO, metadata='{"workflow": "img2img"}'), "Civitai metadata.workflow", COMMON),
        (swarm(refinerupscale=2), "refinerupscale", SWARMUI),
        (swarm(prompt="a pot <segment:lid>"), "prompt syntax", SWARMUI | {"prompt": "a pot <segment:lid>"}),
        (invoke(z_image_seed_variance_enabled=True), "z_image_seed_variance_enabled", INVOKEAI),
        (invoke(generation_mode="z_image_inpaint"), "generation_mode", INVOKEAI),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_field_is_refused_by_name_and_the_way_out_keeps_all_else(redraw, texts, name, settings):
    message = redraw(picture(**texts)).err
    assert advised(message) == ["--without", name]
    assert redraw("theirs.png", *advised(message)).settings == settings


@pytest.mark.parametrize(
    ("texts", "asked"),
    [
        (forge(line="Steps: 3"), "--seed: it is not recorded"),
        (forge(", Module 1: ae, Module 2: qwen_q4"), "--llm qwen_q4"),
        (forge(', Lora hashes: "film: 1"'), "--lora: the prompt has no tag for some"),
        (forge(', Hashes: {"lora:film": "1"}'), "--lora: the prompt has no tag for some"),
        (forge(line=FORGE_LINE.replace("Beta", "KL Optimal")), "--scheduler: Forge's KL Optimal"),
        (forge(line="Steps: 3, Seed: 1, Sampler: DPM++ 2M, Schedule type: Automatic"), "--scheduler: with a DPM++"),
        (forge(", Hires resize: 96x96"), "--hires: it was enlarged to '96x96'"),
        (cpp(CPP_LINE.replace("discrete", "sgm_uniform")), "--scheduler: zimage does not have"),
        (cpp(sampling={"custom_sigmas": [1, 0.5]}), "stop before 0"),
        (civitai(TURBO, {"type": "lora", "weight": 0.8, "modelName": "Paper Lantern"}), "--lora Paper Lantern:0.8"),
        (civitai(TURBO | {"modelVersionName": "Base"}), "--diffusion-model Z Image Base"),
        (swarm(seed=-1), "--seed: it was a random one"),
        (invoke(scheduler="heun"), "--sampler: zimage does not have InvokeAI's 'heun'"),
        (forge(', Note: "cut'), "its text is cut short in the value of 'Note'"),
        ({"prompt": '{"1": '}, "its graph is not valid JSON"),
        ({"prompt": graph(decode={"samples": wire("gone")})}, "the node 'gone', which is missing"),
        ({"prompt": {"nodes": [], "links": []}}, "save it with Export (API)"),
        ({"prompt": "a cat"}, "has no settings of zimage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_says_what_is_missing(redraw, texts, asked):
    run = redraw(picture(**texts))
    assert (run.settings, asked in run.err) == (None, True), run.err


@pytest.mark.parametrize(
    ("texts", "settings", "reason"),
    [
        (forge(line=FORGE_LINE.replace("CPU", "GPU")), FORGE, "noise that was made on a GPU"),
        (forge(line=FORGE_LINE.replace("Beta", "Automatic")), FORGE | {"scheduler": "discrete"}, "Automatic"),
        (cpp(CPP_LINE.replace("cpu", "cuda")), CPP, "--rng cpu"),
        (civitai(TURBO, {"type": "lora", "weight": 2, "modelName": "ink"}), COMMON | {"loras": {"ink": 2}}, "noise"),
        ({"prompt": graph(sampler={"sampler_name": "er_sde"})}, COMFYUI | {"sampler": "er_sde"}, "adds at each step"),
        ({"prompt": graph(unet={"weight_dtype": "fp8_e5m2"})}, COMFYUI, "rounding of the weights"),
        ({"prompt": graph(empty={"width": 44})}, COMFYUI | {"width": 40}, "not a multiple of 16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_line_says_when_the_pixels_cannot_match(redraw, texts, settings, reason):
    run = redraw(picture(**texts))
    [line] = run.err.splitlines()
    assert (run.settings, "may differ" in line, reason in line) == (settings, True, True)


def test_every_sampler_that_adds_noise_gets_that_line():
    assert set(SAMPLERS_THAT_ADD_NOISE) == {name for name, sampler in SAMPLERS.items() if sampler.adds_noise}


def test_no_way_out_loses_a_lora_in_silence(redraw):
    file = picture(**forge(prompt="a pot <lora:film:0.5> <lora:gone:2>"))
    assert "--lora film:0.5  (found, but give it too if you give the others)\n  --lora gone:2" in redraw(file).err
    assert "takes the place of the picture's film:0.5, gone:2" in redraw(file, "--lora", "ink").err
    file = picture(**forge(prompt="a (pot:2) <lora:film:0.5>"))
    assert redraw(file, "-p", "a pan").settings["loras"] == {"film": 0.5}
    assert redraw(file, "--sweep", "prompt=a pan|a jug").settings["loras"] == {"film": 0.5}
    assert "loras" not in redraw(file, "-p", "a pan", "--without", "lora").settings
    assert redraw(file, "-p", "a pan <lora:film:2>").settings["loras"] == {"film": 2}


def test_forge_runs_the_last_of_its_steps_on_a_photo(pipe):
    """It runs int(strength * steps) + 1 of them."""
    for whole in range(1, 31):
        schedule = pipe.engine.prepare(Request(steps=whole, shift=9, scheduler="beta")).passes[0].sigmas
        for strength in (0.1, 0.45, 1):
            text = forge(f", Denoising strength: {strength}", line=FORGE_LINE.replace("3,", f"{whole},", 1))
            request = automatic1111.read(parse_parameters(text["parameters"])).request()
            kept = int(min(strength, 0.999) * whole) + 1
            assert pipe.engine.prepare(request).passes[0].sigmas == schedule[-kept - 1 :]


def test_our_own_text_reads_back(pipe):
    given = COMMON | {"scheduler": "beta", "sampler": "heun", "variety": 0.1, "denoise": 0.5} | HIRES
    resolved = pipe.engine.prepare(Request(**without(given, "hires_strength")))
    recipe = automatic1111.read(parse_parameters(parameters_text(make_record(resolved, model="demo"))))
    assert (recipe.refused, recipe.needed) == ({}, {})
    assert pipe.engine.prepare(recipe.request()).passes == resolved.passes


def test_inspect_gives_the_settings_of_a_picture_that_cannot_be_drawn(zimage):
    nodes = graph(REFUSED["SeedVarianceEnhancer"][0], sampler={"sampler_name": "lcm"})
    Path("a.json").write_text(json.dumps(nodes))
    for file in (picture(prompt=nodes), "a.json"):
        out = zimage("inspect", file).out
        assert f"prompt    {PROMPT}\nseed      31\nsettings  --steps 3 --cfg-scale 1 --scheduler simple" in out
        assert "--sampler: the recorded value 'lcm' is not known" in out
        assert "refused   the node 'SeedVarianceEnhancer'" in out
    for texts in (forge(", Tiling"), cpp(), civitai(TURBO), swarm(), invoke()):
        assert f"prompt    {PROMPT}\nseed      31\n" in zimage("inspect", picture(**texts)).out


def test_the_page_gets_the_settings_and_what_they_lack_from_another_thread(tmp_path, monkeypatch):
    def read_off_the_event_loop(*given):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return recipes_of(*given)

    monkeypatch.setattr(page_routes, "recipes_of", read_off_the_event_loop)
    nodes = graph(FROM_PHOTO, shift=node("ModelSamplingSD3", model=wire("unet")))
    data = picture(tmp_path / "a.png", prompt=nodes).read_bytes()
    with serving.in_process(serving.demo, gallery=tmp_path / "gallery") as server:
        token = {"X-Gallery-Token": serving.TOKEN}
        answer = server.http.post("/gallery/settings", files={"image": data}, headers=token).json()
    assert (answer["fields"]["prompt"], answer["fields"]["denoise"]) == (PROMPT, "0.4")
    assert answer["lacking"] == ["a photo (the picture 'photo.png')", "the node 'ModelSamplingSD3'"]
